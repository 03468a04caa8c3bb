"""TensorFlow in another back end's trainer, where it serves only input and summaries."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf

from nbcluster.trainer.backend import Cell
from nbcluster.trainer.checkpoint.snapshot import Way
from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.keras.seam import Batch, Reading, Source
from nbcluster.trainer.tf_io import checkpoints
from nbcluster.trainer.tf_io.batches import map_leaves, take_rows
from nbcluster.trainer.tf_io.pipelines import DatasetSource, counters_kept
from nbcluster.trainer.tf_io.pushdown import graph_stages, shared_state
from nbcluster.trainer.tf_io.pushdown.source import SplitSource
from nbcluster.trainer.tf_io.seeds import Seeds
from nbcluster.trainer.tf_io.summaries import Summaries


class Guest:
    role = staticmethod(checkpoints.role)

    def __init__(self) -> None:
        self._seeds, self._summaries = Seeds(), Summaries()
        for part in (self._seeds, self._summaries, shared_state, graph_stages):
            part.install()
        self._has_devices = False

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        if not self._has_devices:
            self._has_devices = True
            for kind in ("GPU", "TPU"):
                # They are the back end's. It is too late if the cell's imports have run an op.
                with contextlib.suppress(RuntimeError):
                    tf.config.set_visible_devices([], kind)
        self._seeds.seed(cell.spec.seed)
        with self._summaries.streaming(cell.outbox, cell.checkpoints.workspace.scratch):
            yield

    def source(self, dataset: Any, cell: Cell, gang: Gang, reading: Reading) -> Source:
        if gang.ranks == 1 or reading.share is None:
            return _AsArrays(DatasetSource(dataset), dataset)
        return _AsArrays(SplitSource(dataset, gang, reading, cell.outbox.notice), dataset)

    def save(self, holders: Mapping[Way, Any]) -> Any:
        return checkpoints.save(holders), self._seeds.save()

    def load(
        self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int], cell: Cell
    ) -> None:
        checkpoints.load(holders, saved[0], spared, cell.outbox.notice)
        self._seeds.load(saved[1])


class _AsArrays(Source):
    def __init__(self, source: Source, dataset: Any) -> None:
        self._source, self._dataset = source, dataset
        specs = tf.nest.flatten(dataset.element_spec)
        self._is_ragged = any(isinstance(spec, tf.RaggedTensorSpec) for spec in specs)

    def epoch(self) -> Iterator[Batch]:
        # As in Keras on these back ends, a pass that is never read draws no order.
        yield from map(self._converted, self._source.epoch())

    def glimpse(self) -> Iterator[Batch]:
        # How far tf.data reads ahead is chance, so what it draws here must not count.
        with counters_kept(self._dataset):
            first = list(islice(self._source.glimpse(), 1))
        return map(self._converted, first)

    def obstacle(self) -> str | None:
        ragged = "ragged rows are padded to the longest of the whole batch"
        return self._source.obstacle() or (ragged if self._is_ragged else None)

    def can_jump(self) -> bool:
        return self._source.can_jump()

    def save(self) -> Any:
        return self._source.save()

    def load(self, saved: Any) -> None:
        self._source.load(saved)

    def own_objects(self) -> set[int]:
        return self._source.own_objects()

    def _converted(self, batch: Batch) -> Batch:
        def rows(start: int, end: int) -> Any:
            if not self._is_ragged or end - start == batch.total:
                data = map_leaves(_dense, batch.rows(start, end))
            else:
                data = map_leaves(lambda leaf: take_rows(_dense(leaf), start, end), batch.whole())
            return map_leaves(np.asarray, data)

        return replace(batch, rows=rows)


def _dense(tensor: Any) -> Any:
    if isinstance(tensor, tf.SparseTensor):
        return tf.sparse.to_dense(tf.sparse.reorder(tensor))
    return tensor.to_tensor() if isinstance(tensor, tf.RaggedTensor) else tensor
