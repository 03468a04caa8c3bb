"""The cell that is running, for the overrides to find."""

from nbcluster.trainer import backend
from nbcluster.trainer.backends.torch.gang import Gang


class Context(backend.Context):
    gang: Gang

    def begin(self) -> None:
        self.has_stepped = False
        # DistributedDataParallel modules made so far.
        self.wrappers = 0
