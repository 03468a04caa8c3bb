"""The batches of an epoch. Every rank goes through the same ones and keeps its own rows.

TensorFlow shards by file or by batch, which loses or repeats samples when ranks shuffle
differently, and it votes in every step on whether the data has ended.
"""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow import trainer
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from nbcluster.trainer.backends.tensorflow import pipelines, pushdown
from nbcluster.trainer.backends.tensorflow.batches import Batch, in_order
from nbcluster.trainer.backends.tensorflow.context import running_cell
from nbcluster.trainer.backends.tensorflow.own_loops import undistributed
from nbcluster.trainer.keras.arrays import ArrayBatches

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
    # Python's and NumPy's generators, as that epoch began.
    chance: int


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
        self.deadline = 0.0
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
        self._at_epoch_start = self._pipeline(), _chance()
        super().__iter__()
        return self

    def __next__(self) -> Any:
        return next(self._epoch_iterator)

    def own_objects(self) -> set[int]:
        return set() if self._dataset is None else pipelines.own_objects(self._dataset)

    def place(self, steps: int) -> Place:
        rows, sums = self._first or (0, [])
        pipeline, chance = self._at_epoch_start if steps else (self._pipeline(), _chance())
        return Place(
            self._epochs_begun - bool(steps),
            steps,
            pipeline,
            self._num_batches,
            (self.data_adapter.num_batches, rows),
            sums,
            chance,
        )

    def wind_to(self, place: Place, deadline: float, validate: Callable[[int], bool]) -> Batch:
        """Go on as if read that far, and return the very first batch.

        `validate` reads what `fit` would after an epoch, and says whether there was time to.
        """
        self.deadline, chance = deadline, _chance()
        if self.can_jump and not self.steps_per_epoch and place.epochs:
            self._sample = next(self._get_iterator())
            pipelines.load(self._dataset, place.pipeline)
            had_time = all(map(validate, range(place.epochs)))
        else:
            had_time = all(self.read(None) and validate(epoch) for epoch in range(place.epochs))
        is_in_step = _chance() in (chance, place.chance)
        self._epochs_begun, self._num_batches, chance = place.epochs, place.batches, _chance()
        if place.steps:
            had_time = self.read(place.steps, reads=had_time) and had_time
            self._is_wound = True
        if not had_time:
            running_cell().outbox.notice(
                "Reading the input again up to the checkpoint took longer than the setting "
                "nbcluster.recovery.replay, and was cut short. Training goes on from the "
                "checkpoint, but with the data in another order than in an undisturbed run."
            )
        elif not is_in_step or _chance() != chance:
            running_cell().outbox.notice(
                "The input draws from Python's or NumPy's global generator, so its order or "
                "augmentation from here on may differ from an undisturbed run's. A generator of "
                "its own, such as np.random.default_rng(), is exact."
            )
        return self._sample or next(self._get_iterator())

    @property
    def can_jump(self) -> bool:
        return self._dataset is not None and pipelines.can_jump(self._dataset)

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

    def read(self, steps: int | None, *, reads: bool = True) -> bool:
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
        return not running_cell().gang.any(time.monotonic() > self.deadline, "replay")


trainer.TFEpochIterator = Feed


def _chance() -> int:
    _, key, position, *_ = np.random.get_state()
    return hash((random.getstate()[1], key[0], position))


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
