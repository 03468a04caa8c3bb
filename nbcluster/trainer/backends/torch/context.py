"""The cell that is running, for the overrides to find."""

from nbcluster.trainer import backend
from nbcluster.trainer.backends.torch.files import FileSharing
from nbcluster.trainer.backends.torch.gang import Gang


class Context(backend.Context):
    gang: Gang

    def begin(self, cell: backend.Cell) -> None:
        self.files = FileSharing(self.gang, cell.checkpoints.workspace)
        self.has_stepped = False
        # DistributedDataParallel modules made so far.
        self.wrappers = 0
