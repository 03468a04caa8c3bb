"""Getting each replica's rows to its device, and only those, while the step before still runs."""

import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.keras.seam import Batch
from nbcluster.trainer.keras.splitting.plan import Share
from nbcluster.trainer.tf_io.batches import map_leaves

# A copy to a GPU waits for all that was launched before it, so the launching thread makes none.
_COPIER = ThreadPoolExecutor(1, "nbcluster-prefetch")


class Placer:
    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._ahead = weakref.WeakKeyDictionary[Batch, tuple[list[Share], Future[list[Any]]]]()

    def parts(self, batch: Batch, shares: list[Share]) -> list[Any]:
        if not self._gang.has_devices:
            return _rows(batch, shares)
        assumed, copied = self._ahead.pop(batch, (None, None))
        return copied.result() if copied and assumed == shares else self._copy(_rows(batch, shares))

    def prefetch(self, batch: Batch, shares: list[Share]) -> None:
        if batch not in self._ahead:
            self._ahead[batch] = shares, _COPIER.submit(self._copy, _rows(batch, shares))

    def _copy(self, parts: list[Any]) -> list[Any]:
        placed = []
        for device, part in zip(self._gang.devices, parts, strict=True):
            with tf.device(device):
                placed.append(map_leaves(_here, part))
        return placed


def _rows(batch: Batch, shares: list[Share]) -> list[Any]:
    # Left to itself, TensorFlow would copy the whole batch to the first GPU to slice it there.
    with tf.device("CPU:0"):
        return [batch.rows(share.start, share.start + share.rows) for share in shares]


def _here(leaf: Any) -> Any:
    is_dense = isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string
    return tf.identity(leaf) if is_dense else leaf
