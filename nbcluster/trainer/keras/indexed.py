"""An input that gives only whole batches, by their index. The ranks take turns to ask for them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.keras import python_state
from nbcluster.trainer.keras.seam import Batch, Reading
from nbcluster.trainer.keras.turns import Turns


@dataclass
class Indexed:
    # For notices: the input, and each piece of the user's code that makes a batch.
    title: str
    code: dict[str, Callable[..., Any]]
    make: Callable[[Any], Any]
    threads: int = 1
    # Why it cannot be split, apart from its code.
    obstacle: str | None = None


class InTurns:
    def __init__(
        self, source: Indexed, gang: Gang, reading: Reading, batch_of: Callable[[Any], Batch]
    ) -> None:
        self._source, self._gang, self._reading, self._batch_of = source, gang, reading, batch_of
        states = ((name, python_state.kept_by(code)) for name, code in source.code.items())
        self._obstacle = source.obstacle or next(
            (f"`{name}` of {source.title} {state}" for name, state in states if state), None
        )
        if gang.any(self._obstacle is not None, "split"):
            self._obstacle = self._obstacle or f"{source.title} cannot be split on another rank"
        self.is_possible = self._obstacle is None
        self._turns = Turns(gang, source.make, source.threads)

    @property
    def obstacle(self) -> str | None:
        return self._obstacle or self._turns.obstacle

    def batches(self, indices: Iterator[Any]) -> Iterator[Batch]:
        # Ranks compare their first batches, so each makes its own.
        yield from map(self._batch_of, map(self._watched, islice(indices, 1)))
        if self._obstacle:
            yield from map(self._batch_of, map(self._source.make, indices))
        else:
            yield from self._turns.batches(indices, self._batch_of, self._reading)

    def _watched(self, index: Any) -> Any:
        source = self._source
        code = list(source.code.values())
        before, batch = python_state.fingerprint(code), source.make(index)
        if self._gang.any(python_state.fingerprint(code) != before, "input state"):
            self._obstacle = (
                f"`__getitem__` of {source.title} changes a random generator or a value"
            )
        return batch


def of_py_dataset(adapter: Any, reading: Reading, convert: Callable[[Any], Any]) -> Indexed:
    data = adapter.py_dataset
    title, obstacle = f"`{type(data).__name__}`", None
    if adapter.enqueuer and data.use_multiprocessing:
        obstacle = f"{title} has `use_multiprocessing`"
    elif adapter.enqueuer and not reading.reads_all:
        obstacle = f"{title} has `workers`, and is read only for a number of steps"

    def make(index: int) -> Any:
        return convert(adapter._standardize_batch(data[index]))

    return Indexed(title, {"__getitem__": data.__getitem__}, make, max(data.workers, 1), obstacle)


def order_of_py_dataset(adapter: Any) -> Iterator[int]:
    """Keras's own, which differs between its versions."""
    numbering = copy.copy(adapter)
    numbering.py_dataset = _Numbers(adapter.py_dataset.num_batches)
    numbering.class_weight = None
    yield from (int(batch[0]) for batch in numbering._get_iterator())


class _Numbers:
    """Stands in for a `PyDataset`. Each batch is its own index."""

    def __init__(self, num_batches: int | None) -> None:
        self.num_batches = num_batches

    def __getitem__(self, index: int) -> np.ndarray:
        return np.array(index)
