"""A `PyDataset` gives only whole batches, so the ranks take turns to ask it for them."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.util import structure

from nbcluster.trainer.backends.tensorflow.batches import batch_of
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.pipelines import DatasetSource
from nbcluster.trainer.keras import python_state
from nbcluster.trainer.keras.seam import Batch, Reading
from nbcluster.trainer.keras.turns import Turns


class PyDatasetSource(DatasetSource):
    def __init__(self, adapter: Any, dataset: Any, gang: Gang, reading: Reading) -> None:
        """`dataset` is what Keras makes of it."""
        super().__init__(dataset, length=adapter.num_batches)
        self._adapter, self._gang, self._reading = adapter, gang, reading
        self._title = f"`{type(adapter.py_dataset).__name__}`"
        self._obstacle = self._first_obstacle()
        if gang.any(self._obstacle is not None, "split"):
            self._obstacle = self._obstacle or f"{self._title} cannot be split on another rank"
        self._takes_turns = self._obstacle is None
        if self._takes_turns:
            self._turns = Turns(gang, self._make, max(adapter.py_dataset.workers, 1))
            # Its threads would make every batch.
            adapter.enqueuer = None

    def _first_obstacle(self) -> str | None:
        adapter = self._adapter
        if adapter.enqueuer and adapter.py_dataset.use_multiprocessing:
            return f"{self._title} has `use_multiprocessing`"
        if adapter.enqueuer and not self._reading.reads_all:
            return f"{self._title} has `workers`, and is read only for a number of steps"
        if not all(
            isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(self._dataset.element_spec)
        ):
            return f"{self._title} gives something other than dense arrays"
        state = python_state.kept_by(adapter.py_dataset.__getitem__)
        return state and f"`__getitem__` of {self._title} {state}"

    def obstacle(self) -> str | None:
        return self._obstacle or self._turns.obstacle

    def epoch(self) -> Iterator[Batch]:
        return self._batches() if self._takes_turns else super().epoch()

    def _batches(self) -> Iterator[Batch]:
        # Keras's own order, which differs between its versions.
        numbering = copy.copy(self._adapter)
        numbering.py_dataset = _Numbers(self._adapter.py_dataset.num_batches)
        numbering.class_weight = None
        indices = (int(batch[0]) for batch in numbering._get_iterator())
        # Ranks compare their first batches, so each makes its own.
        yield from map(batch_of, map(self._watched, islice(indices, 1)))
        if self._obstacle:
            yield from map(batch_of, map(self._make, indices))
        else:
            yield from self._turns.batches(indices, batch_of, self._reading)

    def _watched(self, index: int) -> Any:
        code = [self._adapter.py_dataset.__getitem__]
        before, batch = python_state.fingerprint(code), self._make(index)
        if self._gang.any(python_state.fingerprint(code) != before, "input state"):
            self._obstacle = f"`__getitem__` of {self._title} changes a random generator or a value"
        return batch

    def _make(self, index: int) -> Any:
        batch = self._adapter._standardize_batch(self._adapter.py_dataset[index])
        with tf.device("CPU:0"):
            return structure.normalize_element(batch, self._dataset.element_spec)


class _Numbers:
    """Stands in for a `PyDataset`. Each batch is its own index."""

    def __init__(self, num_batches: int | None) -> None:
        self.num_batches = num_batches

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(index)
