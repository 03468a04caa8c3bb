"""`nbcluster.epochs`: controls and recovery for a hand-written loop."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from nbcluster.trainer.backend import Backend, Cell
from nbcluster.trainer.checkpoint.saved_loops import SavedLoop
from nbcluster.trainer.core.tracebacks import is_the_users


def own_epochs(backend: Backend, cell: Cell, count: int, state: Any) -> Iterator[int]:
    caller = sys._getframe(1)
    while caller.f_back and not is_the_users(caller.f_code.co_filename):
        caller = caller.f_back
    return _epochs(backend, cell, count, state, caller, _next_operations(caller))


def _next_operations(frame: FrameType) -> str:
    """The calls, stores and loops that follow the call in progress."""
    names = [i.opname for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti]
    return " ".join(
        name for name in names if re.match("CALL|STORE|GET_ITER|FOR_|LOAD_FAST_AND", name)
    )


def _can_skip(consumer: FrameType, caller: FrameType, operations: str) -> bool:
    """Only a `for` statement keeps nothing of its own: a comprehension or `enumerate` would lose
    the epochs that it never saw."""
    is_in_tqdm = consumer.f_globals.get("__name__", "").startswith("tqdm")
    statement = r"CALL\w* GET_ITER FOR_ITER" if is_in_tqdm else "GET_ITER FOR_ITER"
    is_generator = caller.f_code.co_flags & inspect.CO_GENERATOR
    return bool(re.match(statement, operations)) and not is_generator


def _epochs(
    backend: Backend, cell: Cell, count: int, state: Any, caller: FrameType, operations: str
) -> Iterator[int]:
    loop, reporter = backend.controlled_loop(count, state), cell.reporter
    saved: SavedLoop | None = None
    if (
        state is not None
        and backend.checkpoint_state
        and _can_skip(sys._getframe(1), caller, operations)
    ):
        models = backend.checkpoint_state.models_in(state)
        saved = cell.checkpoints.begin(loop, state, models[0] if len(models) == 1 else state)
    reporter.begin_loop()
    if not saved:
        cell.checkpoints.check_reach(has_ended=False)
    with cell.controls.within(loop):
        if saved and saved.resumes_at:
            if not saved.restore():
                # One epoch builds what is missing, and is then overwritten.
                yield 0
                if not saved.restore():
                    raise saved.refusal("its models or optimizers have other variables")
            if saved.earlier_ranks != (ranks := len(cell.order.peers)):
                cell.outbox.notice(
                    f"The loop goes on with {ranks} ranks, not {saved.earlier_ranks}. If its batch "
                    "size depends on their number, as PyTorch's does, that has changed."
                )
            saved.resume()
        for epoch in cell.controls.epochs(loop):
            reporter.begin_epoch(epoch, loop.epochs, None, loop.learning_rate())
            yield epoch
            reporter.end_epoch({})
