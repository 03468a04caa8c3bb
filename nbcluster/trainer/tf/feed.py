"""The batches of an epoch. Every rank goes through the same ones and keeps its own rows.

TensorFlow shards by file or by batch, which loses or repeats samples when ranks shuffle
differently, and it votes in every step on whether the data has ended.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from nbcluster.trainer.tf import pipelines, pushdown
from nbcluster.trainer.tf.arrays import ArrayBatches
from nbcluster.trainer.tf.batches import Batch, in_order
from nbcluster.trainer.tf.context import running_cell
from nbcluster.trainer.tf.own_loops import undistributed

_STEPS_PER_VOTE = 50


@dataclass
class Place:
    """How far a feed has been read, and what a later pass must find unchanged."""

    epochs: int
    # Into the next one.
    steps: int
    # The pipeline's state as that epoch began.
    pipeline: Any
    batches: int | None
    sizes: tuple[int | None, int]
    checksums: list[float]


class Feed(EpochIterator):
    """Stands in for Keras's TFEpochIterator."""

    # `fit` sets this before Keras makes the feed.
    shuffle_seed = 0
    # `predict` takes whole batches.
    splits = True
    # The one that was made last.
    latest: "Feed | None" = None

    def __init__(self, x: Any, distribute_strategy: Any = None, **arguments: Any) -> None:
        self.source = x = undistributed(x)
        if isinstance(x, tf.data.Dataset):
            # Keras would warn on every rank that it ignores the default.
            arguments["shuffle"] = False
        super().__init__(x, **arguments)
        adapter = self.data_adapter
        Feed.latest = self
        self._epochs_begun = 0
        self._is_wound = False
        self._first: tuple[int, list[float]] | None = None
        self._sample: Batch | None = None
        self._dataset: Any = None
        self._at_epoch_start: Any = None
        if isinstance(adapter, ArrayDataAdapter):
            self._batches = ArrayBatches(adapter, self.shuffle_seed).epoch
            return
        self._dataset = dataset = adapter.get_tf_dataset()
        shared = pushdown.decode_own_rows(dataset, running_cell().gang) if self.splits else None
        self._batches = shared or partial(_dataset_batches, in_order(dataset))

    def _get_iterator(self) -> Iterator[Batch]:
        return self._checked(self._batches()) if self.splits else self._batches()

    def _checked(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for index, batch in enumerate(batches):
            if index == 0:
                check_agreement(batch)
                self._first = self._first or (batch.total, batch.checksums())
            yield batch

    def __iter__(self) -> "Feed":
        if self._is_wound:
            self._is_wound = False
            return self
        self._epochs_begun += 1
        self._at_epoch_start = self._pipeline()
        super().__iter__()
        return self

    def __next__(self) -> Any:
        return next(self._epoch_iterator)

    def own_objects(self) -> set[int]:
        return set() if self._dataset is None else pipelines.own_objects(self._dataset)

    def place(self, steps: int) -> Place:
        rows, sums = self._first or (0, [])
        return Place(
            self._epochs_begun - bool(steps),
            steps,
            self._at_epoch_start if steps else self._pipeline(),
            self._num_batches,
            (self.data_adapter.num_batches, rows),
            sums,
        )

    def wind_to(self, place: Place, seconds: float) -> Batch:
        """Go on as if read that far, and return the very first batch."""
        self._deadline = time.monotonic() + seconds
        can_jump = self._dataset is not None and pipelines.can_jump(self._dataset)
        if can_jump and not self.steps_per_epoch and place.epochs:
            self._sample = next(self._get_iterator())
            pipelines.load(self._dataset, place.pipeline)
            is_exact = True
        else:
            is_exact = all(self._read(None) for _ in range(place.epochs))
        self._epochs_begun, self._num_batches = place.epochs, place.batches
        if place.steps:
            is_exact = self._read(place.steps, reads=is_exact) and is_exact
            self._is_wound = True
        if not is_exact:
            running_cell().outbox.notice(
                f"Reading the input again up to the checkpoint took over {seconds:g} s (the "
                "setting nbcluster.recovery.replay) and was cut short. Training goes on from the "
                "checkpoint, but with the data in another order than in an undisturbed run."
            )
        return self._sample or next(self._get_iterator())

    def difference_from(self, place: Place, first: Batch) -> str | None:
        now = (self.data_adapter.num_batches, first.total)
        if now != place.sizes:
            was, found = (f"{n or 'its'} batches of {rows}" for n, rows in (place.sizes, now))
            return f"`fit` got {found}, where it had {was}"
        differs = [a != b for a, b in zip(first.checksums(), place.checksums, strict=True)]
        # Random augmentation in Python may change the inputs alone, or the targets alone.
        is_other = any(differs) if self._dataset is None else all(differs)
        return "`fit` got other data" if is_other else None

    def _pipeline(self) -> Any:
        return None if self._dataset is None else pipelines.save(self._dataset)

    def _read(self, steps: int | None, *, reads: bool = True) -> bool:
        """Go through an epoch, or its first steps, as Keras does. False if time ran out."""
        with self.catch_stop_iteration():
            for begin, end, iterator in self:
                if reads and self._sample and begin % _STEPS_PER_VOTE < self.steps_per_execution:
                    reads = self._has_time()
                if reads:
                    drawn = list(islice(iterator, self.steps_per_execution))
                    if not drawn:
                        raise StopIteration
                    self._sample = self._sample or drawn[0]
                elif steps is None:
                    return False
                if steps is not None and end + 1 >= steps:
                    break
        return reads

    def _has_time(self) -> bool:
        if self._dataset is None:
            return True
        return not running_cell().gang.any(time.monotonic() > self._deadline, "replay")


trainer.TFEpochIterator = Feed


def _dataset_batches(dataset: Any) -> Iterator[Batch]:
    # The iterator is made now, as Keras makes it, since each one advances a reshuffle.
    return map(Batch.of, iter(dataset))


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
