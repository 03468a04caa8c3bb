"""The batches of an epoch. Every rank goes through the same ones and keeps its own rows.

TensorFlow shards by file or by batch, which loses or repeats samples when ranks shuffle
differently, and it votes in every step on whether the data has ended.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from nbcluster.trainer.tf import pushdown
from nbcluster.trainer.tf.batches import Batch, checksums, in_order, map_leaves
from nbcluster.trainer.tf.context import running_cell
from nbcluster.trainer.tf.own_loops import undistributed
from nbcluster.trainer.tf.patching import overrides


class Feed(EpochIterator):
    """Stands in for Keras's TFEpochIterator."""

    # `fit` sets this before Keras makes the feed.
    shuffle_seed = 0
    # `predict` takes whole batches.
    splits = True

    def __init__(self, x: Any, distribute_strategy: Any = None, **arguments: Any) -> None:
        x = undistributed(x)
        if isinstance(x, tf.data.Dataset):
            # Keras would warn on every rank that it ignores the default.
            arguments["shuffle"] = False
        super().__init__(x, **arguments)
        adapter = self.data_adapter
        if isinstance(adapter, ArrayDataAdapter):
            self._batches = _ArrayBatches(adapter, self.shuffle_seed).epoch
            return
        dataset = adapter.get_tf_dataset()
        shared = pushdown.decode_own_rows(dataset, running_cell().gang) if self.splits else None
        self._batches = shared or partial(_dataset_batches, in_order(dataset))

    def _get_iterator(self) -> Iterator[Batch]:
        return _checked(self._batches()) if self.splits else self._batches()

    def __next__(self) -> Any:
        return next(self._epoch_iterator)


trainer.TFEpochIterator = Feed


def _dataset_batches(dataset: Any) -> Iterator[Batch]:
    # The iterator is made now, as Keras makes it, since each one advances a reshuffle.
    return map(Batch.of, iter(dataset))


def _checked(batches: Iterator[Batch]) -> Iterator[Batch]:
    for index, batch in enumerate(batches):
        if index == 0:
            check_agreement(batch)
        yield batch


def check_agreement(batch: Batch) -> None:
    cell = running_cell()
    if cell.gang.ranks == 1:
        return
    table = cell.gang.table([batch.total, *batch.checksums()], "first batch")
    differs = (table != table[0]).any(axis=0)
    # Random augmentation may change the inputs alone, or the targets alone.
    if differs[0] or differs[1:].all():
        cell.outbox.notice(
            "The ranks see different batches, so samples may be repeated or missed. Give every "
            "rank the same data in the same order (no sharding by rank, no order that depends on "
            "the machine): nbcluster shares out each batch. Random augmentation alone is harmless."
        )


class _ArrayBatches:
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
