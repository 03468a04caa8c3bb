"""The cell that is running, and the step that is being traced, for the overrides to find."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbcluster.trainer import backend
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.backends.tensorflow.variables import Variables


class _Thread(threading.local):
    step: Step | None = None


class Context(backend.Context):
    gang: Gang

    def __init__(self) -> None:
        super().__init__()
        self.variables = Variables()
        # True while the split check holds randomness and batch statistics still.
        self.is_checking = False
        # The tensors that came out of a clipping function meanwhile.
        self.clipped: list[Any] = []
        self._thread = _Thread()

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
        outer, self._thread.step = self._thread.step, step
        try:
            yield
        finally:
            self._thread.step = outer
