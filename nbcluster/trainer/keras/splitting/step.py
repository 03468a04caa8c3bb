"""One replica's pass through a training or test step, and what it owes to the others.

The step function is Keras's or the user's, unchanged. The overrides of losses, metrics and
optimizers find the `Step` in their `Steps` and hand it the values that must be combined.
"""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.keras.splitting.plan import Plan, Rule, Slot

Observer = Callable[[Any, Slot, Sequence[Any]], None]


class Step(ABC):
    def __init__(self, gang: Gang, plan: Plan, observer: Observer | None) -> None:
        self.gang, self.plan, self.observer = gang, plan, observer
        # Each metric updated so far, with its variables' earlier values if it adds up.
        self.metrics: dict[int, tuple[Any, list[Any] | None]] = {}
        self._slots: Counter[tuple[str, str]] = Counter()

    def slot(self, kind: str, name: str, values: Sequence[Any] = ()) -> Slot:
        slot = Slot(kind, name, self._slots[kind, name])
        self._slots[kind, name] += 1
        if values:
            self.observe(slot, values)
        return slot

    def slots(self) -> list[Slot]:
        return [Slot(*key, at) for key, count in self._slots.items() for at in range(count)]

    def observe(self, slot: Slot, values: Sequence[Any]) -> None:
        if self.observer:
            self.observer(self, slot, values)

    def rule(self, slot: Slot, default: Rule | None = None) -> Rule:
        return self.plan.rules.get(slot, default or self.plan.default)

    @abstractmethod
    def weighted(self, value: Any, rule: Rule) -> Any:
        """This replica's term in the sum that gives the whole batch's value."""

    @abstractmethod
    def convert(self, value: Any, given: Rule, wanted: Rule) -> Any: ...

    @abstractmethod
    def sum_now(self, values: Sequence[Any]) -> list[Any]:
        """An extra collective, for what the step cannot go on without."""

    @abstractmethod
    def gather(self, values: Sequence[Any]) -> list[Any]:
        """Each value with every replica's rows. Gradients flow back to this replica's."""

    @abstractmethod
    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        """As they are now, for use at the step's end."""

    @abstractmethod
    def rank_of(self, leaf: Any) -> int | None:
        """None for anything but a dense tensor of numbers."""


OwnStep = TypeVar("OwnStep", bound=Step)


class _Thread(threading.local):
    step: Any = None
    is_in_step = False


class Steps(Generic[OwnStep]):
    """The step that each thread is in."""

    def __init__(self) -> None:
        super().__init__()
        self.check_is_running = False
        self._thread = _Thread()

    @property
    def is_checking(self) -> bool:
        """Whether to hold randomness and batch statistics still. An input's threads go on."""
        return self.check_is_running and self._thread.is_in_step

    @property
    def step(self) -> OwnStep | None:
        step: OwnStep | None = self._thread.step
        return step

    @property
    def splitting_step(self) -> OwnStep | None:
        """The step being run, if it has only part of the batch."""
        step = self.step
        return step if step and step.gang.replicas > 1 else None

    @contextmanager
    def inside(self, step: OwnStep | None) -> Iterator[None]:
        """With None, Keras's losses, metrics and optimizers act as in one process."""
        thread = self._thread
        outer = thread.step, thread.is_in_step
        thread.step, thread.is_in_step = step, True
        try:
            yield
        finally:
            thread.step, thread.is_in_step = outer
