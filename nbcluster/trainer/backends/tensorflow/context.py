"""The cell that is running, and the step that is being traced, for the overrides to find."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbcluster.trainer import backend
from nbcluster.trainer.backends.tensorflow.coupling import CouplingWatch
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.backends.tensorflow.variables import Variables


class _Thread(threading.local):
    step: Step | None = None
    is_in_step = False


class Context(backend.Context):
    gang: Gang

    def __init__(self) -> None:
        super().__init__()
        self.variables = Variables()
        self.check_is_running = False
        # The tensors that came out of a clipping function meanwhile.
        self.clipped: list[Any] = []
        self.watch: CouplingWatch | None = None
        self._thread = _Thread()

    @property
    def is_checking(self) -> bool:
        """Whether to hold randomness and batch statistics still. An input's threads go on."""
        return self.check_is_running and self._thread.is_in_step

    @property
    def step(self) -> Step | None:
        return self._thread.step

    @property
    def splitting_step(self) -> Step | None:
        """The step being run, if it has only part of the batch."""
        step = self._thread.step
        return step if step and step.gang.replicas > 1 else None

    @contextmanager
    def inside(self, step: Step | None) -> Iterator[None]:
        """With None, Keras's losses, metrics and optimizers act as in one process."""
        thread = self._thread
        outer = thread.step, thread.is_in_step
        thread.step, thread.is_in_step = step, True
        try:
            yield
        finally:
            thread.step, thread.is_in_step = outer
