"""Keras's `train_function` and `test_function`: a back end's step, timed and open to controls."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

from nbcluster.trainer.keras.seam import Batch, Seam


class Owner(Protocol):
    """A `fit`, which applies controls itself, once its callbacks have seen the step."""

    def wants_to_save(self) -> bool: ...

    def note_control(self) -> None: ...

    def after_local_step(self) -> None:
        """Under `--sync-every`."""


class Launched(NamedTuple):
    """An execution that the devices may still be working on."""

    launches: list[Any]
    seconds: float
    # Whether it must be read before the next is launched.
    is_last: bool


class Stepper:
    def __init__(self, seam: Seam, model: Any, function: Callable[[Any], Any]) -> None:
        self.seam, self._model = seam, model
        self.step = seam.step_function(model, function)
        self._trains = function == model.train_step
        self.owner: Owner | None = None

    def __call__(self, iterator: Iterator[Any]) -> Any:
        return self.read([self.launch(iterator, is_last=True)])[0]

    def launch(self, iterator: Iterator[Any], *, is_last: bool) -> Launched:
        began, cell, owner = time.perf_counter(), self.seam.cell, self.owner
        items = islice(iterator, self._model.steps_per_execution)
        batches = (item if isinstance(item, Batch) else self.seam.batch(item) for item in items)
        joins = owner.after_local_step if owner and cell.spec.sync_every > 1 else None
        launches, joining = [], 0.0
        for first in batches:
            group = [first, *islice(batches, 0 if joins else first.together - 1)]
            cell.reporter.steps_taken += self._trains * len(group)
            has_control = None
            if is_last := is_last or cell.controls.has_change_due:
                has_control = cell.controls.is_pending or bool(owner and owner.wants_to_save())
            launches.append(self.step.launch(group, has_control))
            if joins:
                joining -= time.perf_counter()
                joins()
                joining += time.perf_counter()
        if not launches:
            raise StopIteration
        return Launched(launches, time.perf_counter() - began - joining, is_last)

    def read(self, executions: list[Launched]) -> list[Any]:
        """The logs of each."""
        began, cell = time.perf_counter(), self.seam.cell
        results = self.step.read([launch for each in executions for launch in each.launches])
        if self._trains and results.seconds:
            seconds = time.perf_counter() - began + sum(each.seconds for each in executions)
            fetch = seconds - results.seconds[0]
            cell.reporter.time_step(results.rows, results.own_rows, fetch, *results.seconds)
        if results.has_control or cell.controls.has_change_due:
            (self.owner.note_control if self.owner else cell.controls.exchange)()
        logs = iter(results.logs)
        return [list(islice(logs, len(each.launches)))[-1] for each in executions]


def whole_batches(model: Any, cause: str, *, trains: bool) -> str:
    """The notice for a step that no rank can take on its rows alone."""
    return (
        f"The {'training' if trains else 'test'} step of {model.name} does not split by sample: "
        f"{cause}. So every worker computes each whole batch: the result is that of one machine, "
        "but no faster."
    )
