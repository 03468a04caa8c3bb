"""A `tf.data` pipeline as a source of batches, split as far as it allows."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import tensorflow as tf

from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.keras import python_state
from nbcluster.trainer.keras.seam import Batch, Reading
from nbcluster.trainer.tf_io.pipelines import DatasetSource, python_tokens
from nbcluster.trainer.tf_io.pushdown.split import Split


class SplitSource(DatasetSource):
    """Its shuffles, caches and counters are the original's, so a checkpoint sees no difference."""

    def __init__(
        self, dataset: Any, gang: Gang, reading: Reading, notice: Callable[[str], None]
    ) -> None:
        super().__init__(dataset)
        self._gang, self._notice = gang, notice
        self._split: Split | None = None
        try:
            with tf.device("CPU:0"):
                self._split = Split(dataset, gang, reading, python_tokens(dataset))
            self._obstacle = self._split.obstacle
        except Exception as error:
            # Reading all of it is always right.
            self._obstacle = f"the pipeline could not be taken apart ({error})"[:200]
        if gang.any(self._split is None, "split"):
            self._split = None

    def obstacle(self) -> str | None:
        return self._obstacle or (self._split.slow_exchange if self._split else None)

    def epoch(self) -> Iterator[Batch]:
        if self._split and self._split.has_caches_to_fill:
            with self._watching(self._split):
                self._split.fill_caches()
        batches = self._split.epoch() if self._split else None
        return super().epoch() if batches is None else self._watched(batches)

    def glimpse(self) -> Iterator[Batch]:
        # One process would not fill its caches now, but later and in another order.
        return super().epoch() if self._split and self._split.has_caches_to_fill else self.epoch()

    def _watched(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        # No callback runs meanwhile, so a change is the pipeline's doing.
        with self._watching(self._split):
            first = list(islice(batches, 1))
        yield from first
        yield from batches

    @contextlib.contextmanager
    def _watching(self, split: Split | None) -> Iterator[None]:
        if not split or not (functions := split.python_functions):
            yield
            return
        before = python_state.fingerprint(functions)
        yield
        if self._gang.any(python_state.fingerprint(functions) != before, "input state"):
            self._split, self._obstacle = None, "a map calls Python code that keeps a state"
            self._notice(
                "A map of the input calls Python code that changes a random generator or a value, "
                "and each rank has called it for only its own rows. So the result may differ from "
                "one machine's. With `-n 1` it is exact, and so it is with random numbers from "
                "`tf.random` in the map itself."
            )
