"""Global batches of TensorFlow's tensors, and taking rows from them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from nbcluster.trainer.keras.checksums import checksums_of
from nbcluster.trainer.keras.seam import Batch
from nbcluster.trainer.keras.splitting import plan
from nbcluster.trainer.tf_io.tensors import Tensor


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)


def in_order(dataset: Any) -> Any:
    """Ranks share out each batch, so they must all see the same order."""
    options = tf.data.Options()
    options.deterministic = True
    return dataset.with_options(options)


def rows_of(replica: Any, replicas: int, total: Any) -> tuple[Any, Any]:
    """As in `plan`, for a total that may be a tensor."""
    return plan.rows_of(replica, replicas, total, min if isinstance(total, int) else tf.minimum)


def take_rows(value: Tensor, start: Any, end: Any) -> Tensor:
    if isinstance(value, tf.SparseTensor):
        first = tf.one_hot(0, value.shape.rank, dtype=tf.int64)
        size = value.dense_shape * (1 - first) + first * tf.cast(end - start, tf.int64)
        part = tf.sparse.slice(value, first * tf.cast(start, tf.int64), size)
        if not tf.executing_eagerly():
            part.set_shape([None, *value.shape[1:]])
        return part
    return value if value.shape.rank == 0 else value[start:end]


def row_count(value: Tensor) -> Any:
    if isinstance(value, tf.RaggedTensor):
        return tf.cast(value.nrows(), tf.int32)
    return tf.shape(value)[0]


def batch_of(data: Any) -> Batch:
    data = map_leaves(_to_tensor, data)
    leaves = [leaf for leaf in tf.nest.flatten(data) if leaf is not None]
    lengths = {
        leaf.shape[0] if leaf.shape[0] is not None else int(row_count(leaf))
        for leaf in leaves
        if leaf.shape.rank
    }
    total = max(lengths, default=1)

    def rows(start: int, end: int) -> Any:
        is_all = end - start == total
        return data if is_all else map_leaves(lambda leaf: take_rows(leaf, start, end), data)

    return Batch(total, rows, lambda: checksums(data), divisible=len(lengths) == 1)


def _to_tensor(value: Any) -> Tensor:
    if isinstance(value, tf.experimental.Optional):
        # It is how tf.data carries a None.
        return None
    if isinstance(value, tf.Tensor | tf.RaggedTensor | tf.SparseTensor):
        return value
    return tf.convert_to_tensor(value)


def checksums(data: Any) -> list[float]:
    def arrays(part: Any) -> Iterator[np.ndarray]:
        leaves = tf.nest.flatten(part, expand_composites=True)
        return (np.asarray(leaf) for leaf in leaves if leaf is not None)

    return checksums_of(data, arrays)
