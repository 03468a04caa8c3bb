"""Batches of arrays that are in memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.data_adapters import array_slicing

from nbcluster.trainer.backends.tensorflow.batches import Batch, checksums, map_leaves
from nbcluster.trainer.backends.tensorflow.patching import overrides


class ArrayBatches:
    """Rows are gathered from the arrays as they are needed, so the arrays are never copied."""

    def __init__(self, adapter: Any, seed: int) -> None:
        self._adapter = adapter
        self._random = np.random.default_rng(seed)
        inputs = keras.tree.lists_to_tuples(adapter._inputs)
        self._columns = map_leaves(_column, inputs)

    def epoch(self) -> Iterator[Batch]:
        count, size, shuffle = (
            getattr(self._adapter, name) for name in ("_num_samples", "_batch_size", "_shuffle")
        )
        # Keras would use the same order in every epoch.
        order = self._random.permutation(count) if shuffle and shuffle != "batch" else None
        for start in range(0, count, size):
            end = min(start + size, count)
            indices = np.arange(start, end) if order is None else order[start:end]
            if shuffle == "batch":
                indices = self._random.permutation(indices)
            rows = partial(self._rows, indices)
            yield Batch(end - start, rows, partial(_checksums, rows, end - start))

    def _rows(self, indices: np.ndarray, start: int, end: int) -> Any:
        chosen = indices[start:end]
        return map_leaves(lambda column: column(chosen), self._columns)


def _checksums(rows: Any, total: int) -> list[float]:
    return checksums(rows(0, total))


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _column(array: Any) -> Any:
    """A function from row numbers to a tensor, converted as Keras converts it."""
    if _is_numeric_array(array):
        dtype = keras.config.floatx() if array.dtype.kind == "f" else array.dtype.name
        return lambda rows: tf.constant(np.asarray(array)[rows].astype(dtype, copy=False))
    converted = array_slicing.convert_to_sliceable(array, target_backend="tensorflow")
    if isinstance(converted, array_slicing.TensorflowSparseWrapper):
        return partial(array_slicing.slice_tensorflow_sparse_wrapper, converted)
    if _is_numeric_array(converted):
        return _column(converted)
    tensor = converted if tf.is_tensor(converted) else tf.convert_to_tensor(converted)
    return partial(tf.gather, tensor)


@overrides(array_slicing, "train_validation_split")
def _split(original: Any, arrays: Any, validation_split: float) -> Any:
    """Keras first casts whole arrays to float32; views are enough for us."""
    leaves = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
    if not leaves or not all(map(_is_numeric_array, leaves)):
        return original(arrays, validation_split)
    rows, _ = original(np.zeros((len(leaves[0]), 0), bool), validation_split)
    return map_leaves(lambda a: a[: len(rows)], arrays), map_leaves(
        lambda a: a[len(rows) :], arrays
    )
