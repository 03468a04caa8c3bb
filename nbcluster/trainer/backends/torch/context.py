"""The cell that is running, for the overrides to find."""

from typing import Any
from weakref import WeakKeyDictionary

from nbcluster.trainer import backend
from nbcluster.trainer.backends.torch.batches import Share
from nbcluster.trainer.backends.torch.frozen import FrozenWeights
from nbcluster.trainer.backends.torch.gang import Gang


class Context(backend.Context):
    gang: Gang

    def begin(self) -> None:
        self.has_stepped = False
        # DistributedDataParallel modules made so far.
        self.wrappers = 0
        # Whether FullyShardedDataParallel has been used.
        self.has_flat_shards = False
        self.frozen = FrozenWeights()
        # By loader: what decided its latest order, and what is to decide its next.
        self.starts: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        self.replays: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()
        # Of the batch that a loader of Accelerate's gave last.
        self.share: Share | None = None
        # Of all that the same loader has given since the last backward pass.
        self.fetched: list[Share] = []
        # Whether all ranks are working on the same rows, and so should draw the same numbers.
        self.has_same_rows = False
        # Of the global batch of the Lightning fit in progress, for loaders that it makes anew.
        self.width: int | None = None
        # By batch size, the widths that loops have kept from their checkpoints.
        self.kept_widths: dict[int | None, int] = {}
        self.has_accelerator = self.is_in_trainer = self.is_making_train_loader = False
