"""How a sweep's trials stand, and which is best. No I/O."""

import math
import threading
import time
import warnings
from collections import Counter, defaultdict

from nbcluster.client.dask_client import POLL_SECONDS
from nbcluster.client.flags import suggestion
from nbcluster.client.run.permit import Permit
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.metric import Metric, short_name
from nbcluster.client.sweep.table import TrialTable
from nbcluster.client.sweep.trial import TrialState
from nbcluster.protocol.errors import ClusterError, ClusterWarning, RemoteError, cause_of
from nbcluster.protocol.events import Notice, State

# With many trials, a fault that they share is told only so often. The table has them all.
MOST_FAILURES_TOLD = 5
TRIALS_BEFORE_GIVING_UP = 3
_TRAINING_LOSS = Metric("loss")


class Standings:
    """The sweep's thread writes under `lock`, and views read under it."""

    def __init__(self, name: str, definition: Definition, *, warns: bool = False) -> None:
        """With `warns`, the first to wait for it gets its notices as warnings."""
        self.name, self.total, self.names = name, definition.total, list(definition.space)
        self.metric = self._wanted = definition.metric
        self.trials: list[TrialState] = []
        self.notices = list(definition.notices)
        self.best: TrialState | None = None
        self.halted, self.ended = False, threading.Event()
        self.lock = threading.RLock()
        self._has_own_metric, self._searches = definition.has_own_metric, definition.searches
        self._failures, self._warns = 0, warns
        self.permit = Permit()

    @property
    def killed(self) -> bool:
        """Nothing comes to the notebook then."""
        return self.permit.is_withdrawn

    def begun(self) -> list[TrialState]:
        with self.lock:
            return [trial for trial in self.trials if trial.tracker]

    def live(self) -> list[TrialState]:
        with self.lock:
            return [trial for trial in self.trials if trial.is_live]

    def ranked(self) -> list[TrialState]:
        """Best first. A trial that failed has no results to offer, whatever its curve says."""
        with self.lock:
            return sorted(self.trials, key=self._rank)

    def table(self) -> TrialTable:
        with self.lock:
            return TrialTable(self.ranked(), self.names, self.metric.name)

    def leader(self) -> TrialState | None:
        """The best of those that have ended."""
        ended = (trial for trial in self.ranked() if trial.record.has_results)
        return next((trial for trial in ended if self._rank(trial) < math.inf), None)

    @property
    def state(self) -> str:
        if not self.ended.is_set():
            waits = all(trial.state == "queued" for trial in self.live())
            return "queued" if waits and self.live() else "running"
        if self.best is None and not self.is_unranked and any(t.failure for t in self.trials):
            return "failed"
        return "stopped" if self.halted else "finished"

    @property
    def is_unranked(self) -> bool:
        """Whether the cell has no loss and was given no metric, so that no best was to be had."""
        begun = self.begun()
        has_no_value = all(trial.value is None for trial in begun)
        return (
            not self._has_own_metric and has_no_value and any(t.record.has_results for t in begun)
        )

    def tally(self) -> str:
        counts = Counter(trial.state for trial in self.ranked())
        ended = sum(counts[state] for state in ("finished", "stopped", "pruned", "failed"))
        odd = [f"{counts[s]} {s}" for s in ("pruned", "stopped", "failed") if counts[s]]
        return ", ".join([f"{ended} of {self.total} trial{'s' * (self.total != 1)} ended", *odd])

    def headline(self) -> str:
        with self.lock:
            line = f"{self.name}: {self.state}, {self.tally()}"
            if best := self.leader():
                line += f"; best {self.metric.name} {best.value:.4g} with {best.settings}"
            return line

    def say(self, text: str) -> None:
        with self.lock:
            if text not in self.notices:
                self.notices.append(text)

    def halt(self) -> None:
        with self.lock:
            if not self.ended.is_set():
                self.halted = True
                for trial in self.trials:
                    trial.stop_wanted = True

    def catch_up(self, trial: TrialState) -> None:
        events = trial.run.events_from(trial.seen)
        trial.seen += len(events)
        with self.lock:
            for event in events:
                trial.record.apply(event)
                if isinstance(event, Notice):
                    self.say(event.text)
            if self.metric is _TRAINING_LOSS and trial.curve(self._wanted):
                self.notices.append(f"{trial.record.name} reports val_loss, so that decides.")
                self._rank_by(self._wanted)
            trial.measure(self.metric)
            if trial.record.outcome:
                self._note_end(trial)

    def conclude(self) -> None:
        with self.lock:
            self._fall_back()
            self.best = self.leader()
            for name in filter(self._made_no_difference, self.names):
                self.say(
                    f"`{name}` made no difference: trials that differ only in it have the very "
                    "same curves. Perhaps the cell overwrites it, as `import *` or `%run` can, or "
                    "uses something that the notebook has already made from it, such as a model."
                )

    def wait_for_best(self, timeout: float | None = None) -> TrialState:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.ended.wait(min(POLL_SECONDS, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                raise TimeoutError(f"The sweep {self.name} is still running after {timeout} s.")
        if self._warns:
            self._warns = False
            for text in self.notices:
                warnings.warn(text, ClusterWarning, stacklevel=3)
        if self.killed:
            raise ClusterError("The sweep was killed. `sweep.table()` shows how far it came.")
        if self.best is None:
            raise self._why_no_best()
        return self.best

    def _why_no_best(self) -> ClusterError:
        begun, name = self.begun(), self.metric.name
        sound = [trial for trial in begun if trial.record.has_results]
        if not sound and (failures := [t.failure for t in begun if t.failure]):
            return RemoteError(failures[0])
        if any(trial.value is not None for trial in sound):
            why = f"every final {name} is NaN or infinite. Try a lower learning rate."
        elif any(trial.record.state is State.FINISHED for trial in sound):
            why = f"none reported {name}. {self._metric_advice()}"
        else:
            why = f"they were stopped before any reported {name}."
        return ClusterError(
            f"No trial is best, so no names came back: {why} Each trial's own are in "
            "`sweep.trials[0].run.result()` and so on."
        )

    def _rank(self, trial: TrialState) -> float:
        return math.inf if trial.failure else self.metric.rank(trial.value)

    def _made_no_difference(self, name: str) -> bool:
        groups = defaultdict(list)
        for trial in self.trials:
            if trial.record.state is State.FINISHED and self._rank(trial) < math.inf:
                rest = repr([value for key, value in trial.params.items() if key != name])
                groups[rest].append(trial.record.series)
        compared = [curves for curves in groups.values() if len(curves) > 1]
        return bool(compared) and all(c == curves[0] for curves in compared for c in curves)

    def _note_end(self, trial: TrialState) -> None:
        if failure := trial.failure:
            self._failures += 1
            if self._failures <= MOST_FAILURES_TOLD:
                why = cause_of(failure)
                self.say(f"{trial.record.name} ({trial.settings}) failed. {why.strip():.500}")
                self._note_whole_numbers(trial)
        elif trial.record.state is State.FINISHED:
            self._fall_back()
            if all(other.value is None for other in self.trials):
                self._note_missing_metric()

    def _note_whole_numbers(self, trial: TrialState) -> None:
        """They are not made floats unasked: to some libraries 1 is a count and 1.0 a share."""
        for name, value in trial.params.items():
            others = (other.params[name] for other in self.trials)
            if type(value) is int and any(type(other) is float for other in others):
                self.say(
                    f"`{name}={value}` is an int among floats. If it must be a float, as Keras's "
                    f"learning rate must, write {value}.0."
                )

    def _note_missing_metric(self) -> None:
        """Said at once, as it may be a slip of the pen with hours of trials to come."""
        missing = f"The trials report no {self.metric.name}"
        finished = sum(trial.record.state is State.FINISHED for trial in self.trials)
        # One set of values may have ended its trial early.
        if self._searches and finished >= TRIALS_BEFORE_GIVING_UP:
            self.say(f"{missing}, so the search has nothing to go by and ends here.")
            self.halt()
        elif self._has_own_metric and any(t.state == "waiting" for t in self.trials):
            self.say(f"{missing}. {self._metric_advice()}")

    def _fall_back(self) -> None:
        if self._has_own_metric or any(trial.value is not None for trial in self.trials):
            return
        if any(trial.curve(_TRAINING_LOSS) for trial in self.trials):
            self._rank_by(_TRAINING_LOSS)
            self.say(
                "No trial has reported val_loss, so they are ranked by their training loss, which "
                "rewards overfitting. Give `fit` validation data, or choose with --metric."
            )

    def _rank_by(self, metric: Metric) -> None:
        self.metric = metric
        for trial in self.trials:
            trial.measure(metric)

    def _metric_advice(self) -> str:
        keys = {key for trial in self.trials for key in trial.record.series}
        if not keys:
            return "Report one with `tf.summary.scalar(NAME, value, step=0)`, and give --metric."
        hint = suggestion(self.metric.name, sorted(map(short_name, keys)))
        return f"--metric chooses another. {hint}"
