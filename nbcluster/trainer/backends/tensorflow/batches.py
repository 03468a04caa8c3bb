"""Global batches of TensorFlow's tensors, and taking rows from them."""

import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.gang import Tensor
from nbcluster.trainer.keras.seam import Batch


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None if leaf is None else function(leaf), structure)


def in_order(dataset: Any) -> Any:
    """Ranks share out each batch, so they must all see the same order."""
    options = tf.data.Options()
    options.deterministic = True
    return dataset.with_options(options)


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
    parts = list(data[:2]) if isinstance(data, tuple | list) else [data]
    sums = [_checksum(part) for part in parts if part is not None]
    return [sums[0], sums[-1]]


def _checksum(part: Any) -> float:
    total = 0
    for leaf in tf.nest.flatten(part, expand_composites=True):
        values = keras.ops.convert_to_numpy(leaf) if leaf is not None else np.zeros(0)
        data = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
        total = zlib.crc32(data, total)
    return float(total)
