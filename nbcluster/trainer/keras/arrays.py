"""Batches of arrays that are in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

from nbcluster.keras_compat import SHUFFLES_BY_EPOCH, array_slicing, shuffled_rows
from nbcluster.trainer.keras.seam import Batch, Seam, Source


class ArraySource(Source):
    """Rows are gathered from the arrays as they are needed, so the arrays are never copied."""

    def __init__(self, seam: Seam, adapter: Any, seed: int) -> None:
        self._seam, self._adapter = seam, adapter
        self.has_open_rows = adapter.has_partial_batch
        self._random = np.random.default_rng(seed)
        self._inputs = keras.tree.lists_to_tuples(adapter._inputs)
        leaves = keras.tree.flatten(self._inputs)
        self._columns = [None if leaf is None else seam.column(leaf) for leaf in leaves]

    def epoch(self) -> Iterator[Batch]:
        for indices in self._order():
            yield Batch(len(indices), partial(self._rows, indices), partial(self._sums, indices))

    def _order(self) -> Iterator[np.ndarray]:
        adapter = self._adapter
        count, size, shuffle = adapter._num_samples, adapter._batch_size, adapter._shuffle
        if shuffle and SHUFFLES_BY_EPOCH:
            yield from shuffled_rows(adapter)
            return
        order = self._random.permutation(count) if shuffle and shuffle != "batch" else None
        for start in range(0, count, size):
            end = min(start + size, count)
            indices = np.arange(start, end) if order is None else order[start:end]
            yield self._random.permutation(indices) if shuffle == "batch" else indices

    def save(self) -> Any:
        return self._adapter._epoch if SHUFFLES_BY_EPOCH else self._random.bit_generator.state

    def load(self, saved: Any) -> None:
        if SHUFFLES_BY_EPOCH:
            self._adapter._epoch = saved
        else:
            self._random.bit_generator.state = saved

    def _rows(self, indices: np.ndarray, start: int, end: int) -> Any:
        leaves = [column and column(indices[start:end]) for column in self._columns]
        return keras.tree.pack_sequence_as(self._inputs, leaves)

    def _sums(self, indices: np.ndarray) -> list[float]:
        return self._seam.batch(self._rows(indices, 0, len(indices))).checksums()


def numeric_column(array: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From row numbers to the rows, as Keras converts them."""
    dtype = keras.config.floatx() if array.dtype.kind == "f" else array.dtype.name
    return lambda rows: np.asarray(array)[rows].astype(dtype, copy=False)


def is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def split_off_validation(arrays: Any, fraction: float) -> Any:
    """Keras first casts whole arrays to float32; views are enough for us."""
    leaves = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
    if not leaves or not all(map(is_numeric_array, leaves)):
        return array_slicing.train_validation_split(arrays, fraction)
    rows, _ = array_slicing.train_validation_split(np.zeros((len(leaves[0]), 0), bool), fraction)

    def part(chosen: slice) -> Any:
        return keras.tree.map_structure(lambda a: None if a is None else a[chosen], arrays)

    return part(slice(len(rows))), part(slice(len(rows), None))
