"""Keras's `train_function` and `test_function`: a back end's step, timed and open to controls."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol

from nbcluster.trainer.keras.seam import Batch, Seam


class Owner(Protocol):
    """A `fit`, which applies controls itself, once its callbacks have seen the step."""

    def wants_to_save(self) -> bool: ...

    def after_step(self, *, has_control: bool) -> None: ...


class Stepper:
    def __init__(self, seam: Seam, model: Any, function: Callable[[Any], Any]) -> None:
        self._seam, self._model = seam, model
        self._step = seam.step_function(model, function)
        self._trains = function == model.train_step
        self.owner: Owner | None = None

    def __call__(self, iterator: Iterator[Any]) -> Any:
        cell, owner, result = self._seam.cell, self.owner, None
        began = time.perf_counter()
        for item in islice(iterator, self._model.steps_per_execution):
            batch = item if isinstance(item, Batch) else self._seam.batch(item)
            result = self._step(
                batch, cell.controls.is_pending or bool(owner and owner.wants_to_save())
            )
            if self._trains and result.seconds:
                fetch = time.perf_counter() - began - result.seconds[0]
                cell.reporter.time_step(batch.total, result.own_rows, fetch, *result.seconds)
            cell.reporter.steps_taken += self._trains
            has_control = result.has_control or cell.controls.has_change_due
            if owner:
                owner.after_step(has_control=has_control)
            elif has_control:
                cell.controls.exchange()
            began = time.perf_counter()
        if result is None:
            raise StopIteration
        return result.logs
