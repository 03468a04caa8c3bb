"""A `PyDataset` as TensorFlow's tensors."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import structure

from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.keras.indexed import InTurns, of_py_dataset, order_of_py_dataset
from nbcluster.trainer.keras.seam import Batch, Reading
from nbcluster.trainer.tf_io.batches import batch_of
from nbcluster.trainer.tf_io.pipelines import DatasetSource


class PyDatasetSource(DatasetSource):
    def __init__(self, adapter: Any, dataset: Any, gang: Gang, reading: Reading) -> None:
        """`dataset` is what Keras makes of it."""
        super().__init__(dataset, length=adapter.num_batches)
        self._adapter, source = adapter, of_py_dataset(adapter, reading, self._convert)
        if not all(isinstance(s, tf.TensorSpec) for s in tf.nest.flatten(dataset.element_spec)):
            source.obstacle = (
                source.obstacle or f"{source.title} gives something other than dense arrays"
            )
        self._turns = InTurns(source, gang, reading, batch_of)
        if self._turns.is_possible:
            # Its threads would make every batch.
            adapter.enqueuer = None

    def obstacle(self) -> str | None:
        return self._turns.obstacle

    def epoch(self) -> Iterator[Batch]:
        if not self._turns.is_possible:
            return super().epoch()
        return self._turns.batches(order_of_py_dataset(self._adapter))

    def _convert(self, batch: Any) -> Any:
        with tf.device("CPU:0"):
            return structure.normalize_element(batch, self._dataset.element_spec)
