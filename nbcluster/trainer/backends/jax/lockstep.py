"""Keeping the ranks' programs in step.

XLA pairs collectives by order alone, so unlike ones hang, crash or mix their data. The ranks
therefore meet on their hosts before each program that has one. A rank that waits there is seen by
the scheduler, and meets none of the timeouts of XLA and Gloo.
"""

import contextlib
import re
import threading
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import pjit
from jax._src.interpreters import pxla
from jax.experimental import multihost_utils

from nbcluster.trainer.core import gang
from nbcluster.trainer.core.overrides import override

_COLLECTIVE = re.compile(
    r" (all-(reduce|gather|to-all)|reduce-scatter|collective-\w+|ragged-all-to-all)(-start)?\("
)


class Gang(gang.Gang):
    # The other ranks have begun a program that this one could not.
    is_out_of_step = False

    def tally(self) -> int | None:
        return None if self.is_out_of_step else super().tally()


@dataclass
class _Program:
    has_collectives: bool
    # What the ranks compare. None if it needs no meeting, or not of all ranks.
    purpose: str | None
    has_run: bool = False


class Lockstep:
    def __init__(self) -> None:
        self._programs = weakref.WeakKeyDictionary[Any, _Program]()
        self._thread = threading.local()
        # Whether the ranks have computed anything together in this cell.
        self.has_shared = False

    def install(self, members: Gang) -> None:
        self._gang = members
        override(pxla.ExecuteReplicated, "__call__", self._execute)
        # JAX's shortcuts for later calls, which pass by all Python code.
        override(pjit, "_get_fastpath_data", self._shortcut)
        override(pxla.MeshExecutable, "create_cpp_call", self._shortcut)
        override(multihost_utils, "assert_equal", self._assert_equal)

    @property
    def is_in_a_step(self) -> bool:
        return getattr(self._thread, "is_in_a_step", False)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """One of Keras's, on which the ranks agree by themselves."""
        before, self._thread.is_in_a_step, self.has_shared = self.is_in_a_step, True, True
        try:
            yield
        finally:
            self._thread.is_in_a_step = before

    def _execute(self, original: Any, runner: Any, *args: Any) -> Any:
        if (program := self._programs.get(runner)) is None:
            program = self._programs[runner] = _describe(runner, args)
        self.has_shared |= program.has_collectives
        # Compiling takes some ranks longer than others, so a step's first run needs a meeting too.
        if program.purpose is None or (program.has_run and self.is_in_a_step):
            return original(runner, *args)
        self._gang.any(False, program.purpose)
        program.has_run = True
        try:
            return original(runner, *args)
        except BaseException:
            self._gang.is_out_of_step = True
            raise

    def _assert_equal(self, original: Any, in_tree: Any, fail_message: str = "") -> None:
        """`jax.device_put` calls it for each batch. JAX would gather every rank's copy, fail on a
        NaN, and from a prefetching thread race with the step's collectives."""
        if not isinstance(in_tree, np.ndarray):
            original(in_tree, fail_message)
        elif threading.current_thread() is threading.main_thread():
            sums = self._gang.table([zlib.crc32(in_tree.tobytes())], f"equal {in_tree.shape}")
            if (sums != sums[0]).any():
                raise AssertionError(fail_message)

    def _shortcut(self, original: Any, executable: Any, *args: Any, **kwargs: Any) -> Any:
        runner = getattr(executable, "unsafe_call", None)
        if isinstance(runner, pxla.ExecuteReplicated) and not self.is_in_a_step:
            program = self._programs.get(runner) or _describe(runner, ())
            if program.purpose:
                return None
        return original(executable, *args, **kwargs)


def _describe(runner: Any, args: tuple[Any, ...]) -> _Program:
    texts = (module.to_string() for module in runner.xla_executable.hlo_modules())
    if not any(map(_COLLECTIVE.search, texts)):
        return _Program(False, None)
    results = runner.out_handler
    ranks = {
        device.process_index for each in results.out_shardings[:1] for device in each.device_set
    }
    shapes = [getattr(each, "shape", ()) for each in (*args, *results.out_avals)]
    return _Program(True, f"{runner.name} {shapes}" if len(ranks) == jax.process_count() else None)
