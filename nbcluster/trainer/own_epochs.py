"""`nbcluster.epochs`: controls and recovery for a hand-written loop."""

import dis
import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from nbcluster.trainer.checkpoints import SavedLoop
from nbcluster.trainer.runtime import Runtime, Scene
from nbcluster.trainer.tracebacks import is_the_users


def own_epochs(runtime: Runtime, scene: Scene, count: int, state: Any) -> Iterator[int]:
    caller = sys._getframe(1)
    while caller.f_back and not is_the_users(caller.f_code.co_filename):
        caller = caller.f_back
    return _epochs(runtime, scene, count, state, caller, _next_operations(caller))


def _next_operations(frame: FrameType) -> list[str]:
    later = (i for i in dis.get_instructions(frame.f_code) if i.offset > frame.f_lasti)
    names = (i.opname for i in later if i.opname != "EXTENDED_ARG")
    # Python 3.11 may be within PRECALL.
    return [name for name, _ in zip(names, range(3), strict=False) if name != "CALL"][:2]


def _can_skip(consumer: FrameType, caller: FrameType, operations: list[str]) -> bool:
    """Only a `for` statement keeps nothing of its own: a comprehension or `enumerate` would lose
    the epochs that it never saw."""
    if caller.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    if consumer.f_globals.get("__name__", "").startswith("tqdm"):
        while consumer.f_back and not is_the_users(consumer.f_code.co_filename):
            consumer = consumer.f_back
        return consumer is caller and not _is_in_comprehension(caller)
    return operations == ["GET_ITER", "FOR_ITER"]


def _is_in_comprehension(frame: FrameType) -> bool:
    """From Python 3.12 it has no frame of its own, and is known by saving its variable."""
    before = [i for i in dis.get_instructions(frame.f_code) if i.offset < frame.f_lasti][-1:]
    return any(instruction.opname != "GET_ITER" for instruction in before)


def _epochs(
    runtime: Runtime, scene: Scene, count: int, state: Any, caller: FrameType, operations: list[str]
) -> Iterator[int]:
    loop, reporter = runtime.steerable_loop(count, state), scene.reporter
    saved: SavedLoop | None = None
    if state is not None and _can_skip(sys._getframe(1), caller, operations):
        models = runtime.keeper.models_in(state)
        saved = scene.checkpoints.begin(loop, state, models[0] if len(models) == 1 else state)
    reporter.begin_loop()
    with scene.steering.within(loop):
        if saved and saved.resumes_at:
            if not saved.restore():
                # One epoch builds what is missing, and is then overwritten.
                yield 0
                if not saved.restore():
                    raise saved.refusal("its models or optimizers have other variables")
            saved.resume()
        for epoch in scene.steering.epochs(loop):
            reporter.begin_epoch(epoch, loop.epochs, None, runtime.rate_of(state))
            yield epoch
            reporter.end_epoch({})
