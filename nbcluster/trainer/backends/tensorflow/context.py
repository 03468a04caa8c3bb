"""The cell that is running, and the step that is being traced, for the overrides to find."""

from typing import Any

from nbcluster.trainer import backend
from nbcluster.trainer.backends.tensorflow.coupling import CouplingWatch
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.backends.tensorflow.variables import Variables
from nbcluster.trainer.keras.splitting.step import Steps


class Context(Steps[Step], backend.Context):
    gang: Gang

    def __init__(self) -> None:
        super().__init__()
        self.variables = Variables()
        # The tensors that came out of a clipping function meanwhile.
        self.clipped: list[Any] = []
        self.watch: CouplingWatch | None = None
