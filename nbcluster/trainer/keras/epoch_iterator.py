"""The batches of an epoch. Every rank goes through the same ones and keeps its own rows.

TensorFlow shards by file or by batch, which loses or repeats samples when ranks shuffle
differently, and it votes in every step on whether the data has ended.
"""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np

from nbcluster import keras_compat
from nbcluster.trainer.keras.arrays import ArraySource
from nbcluster.trainer.keras.prefetch import drawn_ahead
from nbcluster.trainer.keras.seam import Batch, Reading, Seam, Source

_STEPS_PER_VOTE = 50


@dataclass
class Place:
    """How far an input has been read, and what a later pass must find unchanged."""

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
    # The pipeline's state before its first epoch.
    origin: Any


class EpochIterator(keras_compat.EpochIterator):
    def __init__(
        self,
        seam: Seam,
        x: Any,
        *data: Any,
        seed: int = 0,
        share: Literal["rows", "batches"] | None = "rows",
        **options: Any,
    ) -> None:
        """`seed` is for shuffling arrays. `share` is as in `Reading`."""
        self._seam, self.input = seam, seam.whole_input(x)
        if keras_compat.data_adapters.is_tf_dataset(self.input):
            # Keras would warn on every rank that it ignores the default.
            options["shuffle"] = False
        super().__init__(self.input, *data, **options)
        adapter = self.data_adapter
        self.is_in_memory = isinstance(adapter, keras_compat.ArrayDataAdapter)
        self.source: Source = (
            ArraySource(seam, adapter, seed)
            if self.is_in_memory
            else seam.source(adapter, Reading(share, reads_all=not self.steps_per_epoch))
        )
        self._prefetches = share == "rows" and seam.gang.has_devices
        self._epochs_begun = 0
        self._is_wound = False
        self._first: tuple[int, Callable[[], list[float]]] | None = None
        self._sample: Batch | None = None
        self._at_epoch_start: Any = None
        self._origin: Any = None

    def peek(self) -> Batch:
        """The first batch, for building a model. It takes what Keras's own look would take."""
        if keras_compat.PEEK_BEGINS_AN_EPOCH:
            self.data_adapter.on_epoch_begin()
        self._seam.begin_pass(self.data_adapter, is_read=True)
        for batch in self.source.glimpse():
            return batch
        raise ValueError("The model cannot be built, since its data set is empty.")

    def _get_iterator(self) -> Iterator[Batch]:
        has_ended = self._current_iterator is not None and self._steps_seen >= (
            self._num_batches or math.inf
        )
        self._seam.begin_pass(
            self.data_adapter, is_read=bool(self.steps_per_epoch) or not has_ended
        )
        batches = self._checked(self.source.epoch())
        if self._prefetches:
            return drawn_ahead(batches, self.steps_per_execution, self._seam.gang.replicas)
        return batches

    def _checked(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for index, batch in enumerate(batches):
            batch.has_open_rows = keras_compat.TRACES_DECLARED_SHAPES and self.source.has_open_rows
            if index == 0:
                sums = (batch.raw_checksums or batch.checksums)()
                _check_agreement(self._seam, batch.total, sums)
                self._first = self._first or (
                    batch.total,
                    batch.checksums if batch.raw_checksums else sums.copy,
                )
            yield batch

    def __iter__(self) -> "EpochIterator":
        if self._is_wound:
            self._is_wound = False
            return self
        self._epochs_begun += 1
        self._at_epoch_start = self.source.save(), _chance()
        if self._epochs_begun == 1:
            self._origin = self._at_epoch_start[0]
        super().__iter__()
        return self

    def place(self, steps: int) -> Place:
        rows, sums = self._first or (0, list)
        pipeline, chance = self._at_epoch_start if steps else (self.source.save(), _chance())
        return Place(
            self._epochs_begun - bool(steps),
            steps,
            pipeline,
            self._num_batches,
            (self.data_adapter.num_batches, rows),
            sums(),
            chance,
            self._origin,
        )

    def wind_to(self, place: Place, deadline: float, validate: Callable[[int], bool]) -> Batch:
        """Go on as if read that far, and return the very first batch.

        `validate` reads what `fit` would after an epoch, and says whether there was time to.
        """
        chance = _chance()
        # A resumed run's inputs are the notebook's of today, which has read or seeded them anew.
        self._origin = place.origin
        self.source.load(place.origin)
        if self.source.can_jump() and not self.steps_per_epoch and place.epochs:
            self._sample = next(self._get_iterator())
            self.source.load(place.pipeline)
            had_time = all(map(validate, range(place.epochs)))
        else:
            had_time = all(
                self.read(None, deadline) and validate(epoch) for epoch in range(place.epochs)
            )
        is_in_step = _chance() in (chance, place.chance)
        self._epochs_begun, self._num_batches, chance = place.epochs, place.batches, _chance()
        if place.steps:
            had_time = self.read(place.steps, deadline, reads=had_time) and had_time
            self._is_wound = True
        if not had_time:
            self._seam.cell.outbox.notice(
                "Reading the input again up to the checkpoint took longer than the setting "
                "nbcluster.recovery.replay, and was cut short. Training goes on from the "
                "checkpoint, but with the data in another order than in an undisturbed run."
            )
        elif not is_in_step or _chance() != chance:
            self._seam.cell.outbox.notice(
                "The input draws from Python's or NumPy's global generator, so its order or "
                "augmentation from here on may differ from an undisturbed run's. A generator of "
                "its own, such as np.random.default_rng(), is exact."
            )
        return self._sample or next(self._get_iterator())

    def difference_from(self, place: Place, first: Batch) -> str | None:
        now = (self.data_adapter.num_batches, first.total)
        if now != place.sizes:
            was, found = (f"{n or 'its'} batches of {rows}" for n, rows in (place.sizes, now))
            return f"`fit` got {found}, where it had {was}"
        if first.raw_checksums and first.raw_checksums() == place.checksums:
            # Earlier checkpoints of a split pipeline hold these.
            return None
        differs = [a != b for a, b in zip(first.checksums(), place.checksums, strict=True)]
        # Random augmentation in Python may change the inputs alone, or the targets alone.
        is_other = any(differs) if self.is_in_memory else all(differs)
        return "`fit` got other data, or the same in another order" if is_other else None

    def read(self, steps: int | None, deadline: float, *, reads: bool = True) -> bool:
        """Go through an epoch, or its first steps, as Keras does. False if time ran out."""
        with self.catch_stop_iteration():
            for begin, end, iterator in self:
                if reads and self._sample and begin % _STEPS_PER_VOTE < self.steps_per_execution:
                    reads = self._has_time(deadline)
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

    def _has_time(self, deadline: float) -> bool:
        return self.is_in_memory or not self._seam.gang.any(time.monotonic() > deadline, "replay")


def _chance() -> int:
    _, key, position, *_ = np.random.get_state()
    return hash((random.getstate()[1], key[0], position))


def _check_agreement(seam: Seam, rows: int, checksums: list[float]) -> None:
    table = seam.gang.table([rows, *checksums], "first batch")
    differs = (table != table[0]).any(axis=0)
    # Random augmentation may change the inputs alone, or the targets alone.
    if differs[0] or differs[1:].all():
        seam.cell.outbox.notice(
            "The ranks see different batches, so samples may be repeated or missed. Give every "
            "rank the same data in the same order (no sharding by rank, no order that depends on "
            "the machine): nbcluster shares out each batch. Random augmentation alone is harmless."
        )
