"""Applying the user's controls. All ranks apply each one, in the same order, at the same step."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import Empty

from nbcluster.protocol import commands
from nbcluster.protocol.commands import Control
from nbcluster.protocol.events import Refused, State, StateChanged, Steered
from nbcluster.trainer.channel import Inbox
from nbcluster.trainer.outbox import Outbox
from nbcluster.trainer.reporting import Reporter

# Returns rank 0's argument on every rank.
Broadcast = Callable[[list[float]], list[float]]

_KINDS = (commands.Pause, commands.Resume, commands.Step, commands.Stop, commands.Set)
_UNSET = -1


@dataclass
class Loop:
    """A training loop: a call of `fit` or of `nbcluster.epochs`."""

    epochs: int
    set_learning_rate: Callable[[float], None]
    why_rate_is_fixed: str | None = None
    on_new_total: Callable[[int], None] = lambda epochs: None
    # Epochs that have begun, counted from the loop's epoch 0.
    begun: int = 0


class Steering:
    def __init__(
        self, inbox: Inbox, broadcast: Broadcast, reporter: Reporter, *, leads: bool, step: bool
    ) -> None:
        self._inbox = inbox
        self._broadcast = broadcast
        self._reporter = reporter
        self._outbox: Outbox = reporter.outbox
        self._leads = leads
        self._pause_each_epoch = step
        self._paused = False
        self._loops: list[Loop] = []
        self.stopped = False

    @property
    def has_news(self) -> bool:
        """Whether to call `exchange`. It rides in each step's collective, so all ranks know."""
        return self._leads and not self._inbox.empty()

    def epochs(self, loop: Loop, first: int = 0) -> Iterator[int]:
        """The loop's epochs, up to a total that may change as it goes."""
        loop.begun = first
        self._loops.append(loop)
        try:
            while True:
                self.exchange()
                if self.stopped or loop.begun >= loop.epochs:
                    return
                loop.begun += 1
                yield loop.begun - 1
                if self._pause_each_epoch and loop.begun < loop.epochs and not self.stopped:
                    self._set_paused(True, "paused")
        finally:
            self._loops.remove(loop)

    def exchange(self) -> None:
        """Apply the controls that rank 0 has received, and wait here while paused."""
        while True:
            began = time.perf_counter()
            control = self._next_control()
            self._reporter.skip_time(time.perf_counter() - began)
            if control is None:
                return
            self._apply(control)

    def refuse_leftovers(self) -> None:
        while self.has_news:
            if not isinstance(control := self._inbox.get(), commands.Stop | commands.Resume):
                name = type(control).__name__
                self._outbox.add(
                    Refused(f"{name} had no effect: no training loop was left to run.")
                )

    def _next_control(self) -> Control | None:
        try:
            mine = self._inbox.get(block=self._paused) if self._leads else None
        except Empty:
            mine = None
        return _from_numbers(self._broadcast(_to_numbers(mine)))

    def _apply(self, control: Control) -> None:
        match control:
            case commands.Pause():
                self._set_paused(not self.stopped, "paused")
            case commands.Resume() | commands.Step():
                self._pause_each_epoch = isinstance(control, commands.Step)
                self._set_paused(False, None)
            case commands.Stop() if not self.stopped:
                self.stopped = True
                self._set_paused(False, None)
                self._mark("stopped")
            case commands.Set() if not self._loops:
                self._outbox.add(
                    Refused("No training loop is running, so there is nothing to set.")
                )
            case commands.Set(epochs, learning_rate):
                if epochs is not None:
                    self._set_epochs(self._loops[-1], epochs)
                if learning_rate is not None:
                    self._set_learning_rate(self._loops[-1], learning_rate)

    def _set_paused(self, paused: bool, label: str | None) -> None:
        if paused != self._paused:
            self._paused = paused
            self._reporter.publish()
            if label:
                self._mark(label)
            self._outbox.add(StateChanged(State.PAUSED if paused else State.RUNNING))

    def _set_epochs(self, loop: Loop, epochs: int) -> None:
        if epochs < loop.begun:
            reason = f"Epoch {loop.begun} has begun, so the total cannot be {epochs}."
            self._outbox.add(Refused(f"{reason} Use {loop.begun} or more, or Stop."))
            return
        loop.epochs = epochs
        loop.on_new_total(epochs)
        self._reporter.set_epochs(epochs)
        self._mark(f"epochs = {epochs}")

    def _set_learning_rate(self, loop: Loop, learning_rate: float) -> None:
        if reason := loop.why_rate_is_fixed:
            self._outbox.add(Refused(f"The learning rate cannot be set: {reason}."))
            return
        loop.set_learning_rate(learning_rate)
        self._reporter.set_learning_rate(learning_rate)
        self._mark(f"learning rate = {learning_rate:g}")

    def _mark(self, label: str) -> None:
        self._outbox.add(Steered(label, *self._reporter.position))


def _to_numbers(control: Control | None) -> list[float]:
    if control is None:
        return [_UNSET] * 3
    values = (getattr(control, name, None) for name in ("epochs", "learning_rate"))
    return [_KINDS.index(type(control)), *(_UNSET if value is None else value for value in values)]


def _from_numbers(numbers: list[float]) -> Control | None:
    kind, epochs, rate = (None if number == _UNSET else number for number in numbers)
    if kind is None:
        return None
    if _KINDS[int(kind)] is commands.Set:
        return commands.Set(None if epochs is None else int(epochs), rate)
    return _KINDS[int(kind)]()
