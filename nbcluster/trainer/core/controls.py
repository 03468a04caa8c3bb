"""Applying the user's controls. All ranks apply each one, in the same order, at the same step."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from queue import Empty
from typing import Any

from msgspec.structs import replace

from nbcluster.protocol import controls
from nbcluster.protocol.controls import Control
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Applied, Refused, State, StateChanged
from nbcluster.protocol.history import Change
from nbcluster.protocol.orders import Regroup
from nbcluster.trainer.core.channel import Inbox
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.reporting import Reporter
from nbcluster.trainer.core.script import Script

# Returns rank 0's argument on every rank.
Broadcast = Callable[[list[float]], list[float]]


class _Save:
    """Rank 0's own control: save a checkpoint here."""


class _SaveLast(_Save):
    """And then wait to be ended."""


_KINDS = (
    *(controls.Pause, controls.Resume, controls.Step, controls.Stop, controls.Set),
    *(_Save, _SaveLast),
)
_UNSET = -1
NO_OPTIMIZER = "the loop names no optimizer; pass it as nbcluster.epochs(n, state=[optimizer])"


@dataclass(eq=False)
class Loop:
    """A training loop: a call of `fit` or of `nbcluster.epochs`."""

    epochs: int
    learning_rate: Callable[[], float | None]
    set_learning_rate: Callable[[float], None]
    why_rate_is_fixed: str | None = None
    on_new_total: Callable[[int], None] = lambda epochs: None
    # Epochs that have begun, counted from the loop's epoch 0.
    begun: int = 0
    # Saves a checkpoint, given whether it is this gang's last. None if the loop has none.
    save: Callable[[bool], None] | None = None
    # Whether it saves as it ends or is stopped, whatever that costs.
    saves_its_end: bool = False
    # A callback has ended it.
    is_over: bool = False
    why_total_is_fixed: str | None = None
    # The rate that the cell asks for, if its schedule warms up from zero.
    peak_rate: float | None = None


def found_in(state: object, kind: Any) -> list[Any]:
    """Those of a kind in a loop's `state`, which has lists and dicts as its user likes."""
    if isinstance(state, dict | list | tuple):
        parts = state.values() if isinstance(state, dict) else state
        return [found for part in parts for found in found_in(part, kind)]
    return [state] if isinstance(state, kind) else []


class Controls:
    def __init__(
        self,
        inbox: Inbox,
        broadcast: Broadcast,
        reporter: Reporter,
        is_checkpoint_due: Callable[..., bool],
        *,
        leads: bool,
        step: bool,
        script: list[Change],
    ) -> None:
        self._inbox = inbox
        self._broadcast = broadcast
        self._reporter = reporter
        self._outbox: Outbox = reporter.outbox
        self._is_checkpoint_due = is_checkpoint_due
        self._leads = leads
        self._pause_each_epoch = step
        self._paused = False
        self._loops: list[Loop] = []
        self._regroup: Regroup | None = None
        self._script = Script(script)
        # It waits for the checkpoint from which the run can be resumed.
        self._held_stop: Control | None = None
        # A control must not be applied at another step in a later pass.
        self._owes_checkpoint = False
        self.controls_taken = self.changes = 0
        self.stopped = False
        # Until a later pass reaches the checkpoint, controls wait and nothing is saved.
        self.is_catching_up = False

    @property
    def is_pending(self) -> bool:
        """Whether to call `exchange`. It rides in each step's collective, so all ranks know."""
        return self._leads and not self.is_catching_up and not self._inbox.empty()

    @property
    def has_change_due(self) -> bool:
        """Also a reason to call `exchange`. All ranks know of it without a collective."""
        return self._due_change() is not None

    @property
    def is_in_saved_loop(self) -> bool:
        return any(loop.save for loop in self._loops)

    def wants_to_save(self, loop: Loop) -> bool:
        """Within an epoch. All ranks learn of it as they do of a control."""
        return self._leads and self._save_due(loop, at_epoch_end=False) is not None

    @contextlib.contextmanager
    def within(self, loop: Loop) -> Iterator[None]:
        self._loops.append(loop)
        try:
            yield
        finally:
            self._loops.remove(loop)

    def epochs(self, loop: Loop) -> Iterator[int]:
        """The loop's epochs from `loop.begun`, up to a total that may change as it goes."""
        self.exchange()
        while not self.stopped and loop.begun < loop.epochs:
            loop.begun += 1
            yield loop.begun - 1
            self.end_epoch(loop)

    def end_epoch(self, loop: Loop) -> None:
        if loop.begun < loop.epochs:
            self.pause_if_stepping()
        self.exchange(loop, at_epoch_end=True)

    def pause_if_stepping(self) -> bool:
        """After an epoch, or in a loop that is steered by steps, after a step."""
        if pauses := self._pause_each_epoch and not self.stopped and not self.is_catching_up:
            self._set_paused(True, "paused")
        return pauses

    def exchange(self, saving: Loop | None = None, *, at_epoch_end: bool = False) -> None:
        """Apply the controls that rank 0 has received, and wait here while paused.

        `saving` is a loop that is between two steps, and so can save a checkpoint.
        """
        has_saved = False
        while change := self._due_change():
            self._follow(change)
        while not self.is_catching_up:
            began = time.perf_counter()
            mine = self._decide(saving, at_epoch_end, has_saved) if self._leads else None
            control = _from_numbers(self._broadcast(_to_numbers(mine)))
            self._reporter.skip_time(time.perf_counter() - began)
            if control is None:
                return
            if isinstance(control, _Save):
                assert saving
                assert saving.save
                self._owes_checkpoint, has_saved = False, True
                saving.save(isinstance(control, _SaveLast))
            else:
                self.controls_taken += 1
                self.apply(control)

    def save(self) -> tuple[int, int, bool, bool]:
        return self.controls_taken, self._script.done, self._paused, self._pause_each_epoch

    def catch_up(
        self, saved: tuple[int, int, bool, bool] | None, changes: int, label: str | None
    ) -> None:
        """With nothing `saved`, the checkpoint is another run's, whose pauses do not bind this."""
        paused, self.changes, self.is_catching_up = False, changes, False
        if saved:
            self.controls_taken, self._script.done, paused, self._pause_each_epoch = saved
        if label:
            self._mark(label)
        self._set_paused(paused, None)
        self._owes_checkpoint = False

    def refuse_leftovers(self) -> None:
        if not self.stopped and any(change.moment.loops is None for change in self._script.left):
            self._outbox.add(Refused("The fork changed nothing: training had ended by its epoch."))
        while self._leads and not self._inbox.empty():
            control = self._inbox.get()
            if not isinstance(control, controls.Stop | controls.Resume | Regroup):
                name = type(control).__name__
                self._outbox.add(
                    Refused(f"{name} had no effect: no training loop was left to run.")
                )

    def _decide(
        self, saving: Loop | None, at_epoch_end: bool, has_saved: bool
    ) -> Control | _Save | None:
        if stop := self._held_stop:
            self._held_stop = None
            return stop
        while True:
            save = self._save_due(saving, at_epoch_end, by_the_clock=not has_saved)
            try:
                message = self._inbox.get(block=self._paused and not save)
            except Empty:
                return save
            is_unsaved = saving and saving.saves_its_end and not (has_saved or self.stopped)
            if isinstance(message, controls.Stop) and is_unsaved:
                self._held_stop = message
                return _Save()
            if not isinstance(message, Regroup):
                return message
            self._regroup = message

    def _save_due(
        self, loop: Loop | None, at_epoch_end: bool, *, by_the_clock: bool = True
    ) -> _Save | None:
        if not loop or not loop.save or self.stopped or self.is_catching_up:
            return None
        can_grow = at_epoch_end and loop.begun < loop.epochs
        if self._regroup and (self._regroup.at_once or can_grow):
            return _SaveLast()
        is_end = at_epoch_end and loop.saves_its_end and (loop.is_over or not can_grow)
        is_time = by_the_clock and (is_end or self._is_checkpoint_due(at_epoch_end=at_epoch_end))
        return _Save() if self._owes_checkpoint or is_time else None

    def apply(self, control: Control) -> None:
        match control:
            case controls.Pause():
                self._set_paused(not self.stopped, "paused")
            case controls.Resume() | controls.Step():
                self._pause_each_epoch = isinstance(control, controls.Step)
                self._set_paused(False, None)
            case controls.Stop() if not self.stopped:
                self.stopped = True
                self._set_paused(False, None)
                self._mark("stopped")
            case controls.Set() if not self._loops:
                self._outbox.add(
                    Refused("No training loop is running, so there is nothing to set.")
                )
            case controls.Set(epochs, rate):
                for single in (controls.Set(epochs=epochs), controls.Set(learning_rate=rate)):
                    if reason := self._change(Change(self._reporter.moment, single)):
                        self._outbox.add(Refused(reason))

    def _due_change(self) -> Change | None:
        if not self._script.left or not self._loops or self.is_catching_up or self.stopped:
            return None
        loop, now = self._loops[-1], self._reporter.moment
        return self._script.due(now, has_epochs_left=loop.begun < loop.epochs, is_over=loop.is_over)

    def _follow(self, change: Change) -> None:
        self._script.done += 1
        is_the_forks = change.moment.loops is None
        # A fork that went on unchanged would pass for the experiment that was asked for.
        if (reason := self._change(change)) and is_the_forks:
            raise ClusterError(reason)

    def _set_paused(self, paused: bool, label: str | None) -> None:
        if paused != self._paused:
            self._paused = paused
            self._owes_checkpoint |= paused
            self._reporter.note_pause(paused)
            self._reporter.publish()
            if label:
                self._mark(label)
            self._outbox.add(StateChanged(State.PAUSED if paused else State.RUNNING))

    def _change(self, change: Change) -> str | None:
        """Of one setting. Returns why not, if it cannot be made."""
        loop, epochs, rate = self._loops[-1], change.control.epochs, change.control.learning_rate
        if epochs is not None:
            if loop.why_total_is_fixed:
                return f"The number of epochs cannot be set: {loop.why_total_is_fixed}."
            if epochs < loop.begun:
                reason = f"Epoch {loop.begun} has begun, so the total cannot be {epochs}."
                return f"{reason} Use {loop.begun} or more, or Stop."
            loop.epochs, label = epochs, f"epochs = {epochs}"
            loop.on_new_total(epochs)
            self._reporter.set_epochs(epochs)
        elif rate is not None:
            if loop.why_rate_is_fixed:
                return f"The learning rate cannot be set: {loop.why_rate_is_fixed}."
            loop.set_learning_rate(rate)
            self._reporter.set_learning_rate(rate)
            label = f"learning rate = {rate:g}"
        else:
            return None
        self._mark(label, replace(change, number=self.changes))
        self._owes_checkpoint, self.changes = True, self.changes + 1
        return None

    def _mark(self, label: str, change: Change | None = None) -> None:
        self._outbox.add(Applied(label, *self._reporter.position, change))


def _to_numbers(control: Control | _Save | None) -> list[float]:
    if control is None:
        return [_UNSET] * 3
    values = (getattr(control, name, None) for name in ("epochs", "learning_rate"))
    return [_KINDS.index(type(control)), *(_UNSET if value is None else value for value in values)]


def _from_numbers(numbers: list[float]) -> Control | _Save | None:
    kind, epochs, rate = (None if number == _UNSET else number for number in numbers)
    if kind is None:
        return None
    if _KINDS[int(kind)] is controls.Set:
        return controls.Set(None if epochs is None else int(epochs), rate)
    return _KINDS[int(kind)]()
