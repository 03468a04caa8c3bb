"""A handle on a sweep, and the thread that keeps its trials going."""

import contextlib
import math
import threading
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.plans import Grid, Plan, Search
from nbcluster.client.sweep.result_store import deliver_files
from nbcluster.client.sweep.standings import Standings
from nbcluster.client.sweep.submitter import Submitter
from nbcluster.client.sweep.trial import Trial
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError, ClusterWarning
from nbcluster.protocol.events import State

if TYPE_CHECKING:
    from nbcluster.client.cluster import Cluster

POLL_SECONDS = 0.05


class Sweep:
    """One cell, run once for each set of values. `Cluster.submit(..., sweep=...)` makes it."""

    def __init__(
        self,
        cluster: "Cluster",
        definition: Definition,
        namespace: dict[str, Any],
        *,
        _in_place: bool = False,
        _on_progress: OnProgress = lambda sent, total: None,
    ) -> None:
        submitter = Submitter(cluster, definition, namespace, _in_place)
        self._standings = standings = Standings(submitter.name, definition)
        self._ended = threading.Event()
        self._warned = _in_place
        self._killed = False
        plan: Plan = Grid(definition.space)
        if definition.searches:
            plan = Search(definition.space, definition.metric, definition.total, submitter.seed)
        driver = _Driver(submitter, plan, standings)
        # Here, so that the caller gets any refusal, and the inputs are sent before it goes on.
        driver.begin(_on_progress)
        name = f"nbcluster {submitter.name}"
        threading.Thread(target=self._drive, args=(driver,), name=name, daemon=True).start()

    @property
    def name(self) -> str:
        return self._standings.name

    @property
    def trials(self) -> list[Trial]:
        """Those that have begun, in order."""
        return self._standings.begun()

    @property
    def best(self) -> Trial:
        """The trial with the best final value of the metric. Waits for the sweep to end."""
        return self._wait(None)

    def table(self) -> list[dict[str, Any]]:
        """A row for each trial as it stands now, best first."""
        return self._standings.table()

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait, then return what the best trial assigned or changed."""
        return self._wait(timeout).run.result()

    def stop(self) -> None:
        """Stop the trials in progress and begin no more. The best so far is then the best."""
        self._standings.halt()

    def __repr__(self) -> str:
        return f"<Sweep {self._standings.headline()}>"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[()], dict[str, Any]]:
        # So that a later %%cluster cell can read `sweep.best.params`.
        if not self._ended.is_set():
            raise ClusterError(f"{self.name} has not ended")
        best = {"best": self._standings.best} if self._standings.best else {}
        return SimpleNamespace, (), {"name": self.name, "trials": self.trials, **best}

    def _wait(self, timeout: float | None) -> Trial:
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The sweep {self.name} is still running after {timeout} s.")
        if not self._warned:
            self._warned = True
            for text in self._standings.notices:
                warnings.warn(text, ClusterWarning, stacklevel=3)
        if self._killed:
            raise ClusterError("The sweep was killed. `sweep.table()` shows how far it came.")
        if self._standings.best is None:
            raise self._standings.why_no_best()
        return self._standings.best

    def _kill(self) -> None:
        """End the trainers at once. Nothing comes to the notebook."""
        self._killed = True
        self._standings.halt()
        # Chosen first, since the cell abandons them if the scheduler is slow to answer.
        for run in [trial.run for trial in self.trials if not trial.run.state.ended]:
            with contextlib.suppress(ClusterError):
                run._kill()

    def _drive(self, driver: "_Driver") -> None:
        try:
            while driver.advance():
                time.sleep(POLL_SECONDS)
            if not self._killed:
                driver.conclude()
        except Exception as error:
            # Whatever went wrong, nobody may be left waiting.
            self._standings.say(f"The sweep could not go on: {error!r}")
            self._kill()
        finally:
            self._standings.has_ended = True
            self._ended.set()


class _Driver:
    """All calls to the scheduler are made here, and none under the standings' lock."""

    def __init__(self, submitter: Submitter, plan: Plan, standings: Standings) -> None:
        self._submitter, self._plan, self._standings = submitter, plan, standings
        # A refusal, such as for too few workers, may pass once a trial of ours has ended.
        self._refused = False

    def begin(self, on_progress: OnProgress) -> None:
        # A search chooses each trial's values as late as it can.
        for _ in range(self._standings.total if isinstance(self._plan, Grid) else 1):
            self._add_trial()
        self._launch(self._standings.trials[0], on_progress)

    def advance(self) -> bool:
        """Returns whether there is more to do."""
        for trial in self._standings.live():
            self._follow(trial)
        try:
            while not self._refused and (waiting := self._next_trial()):
                self._launch(waiting)
        except ClusterError as error:
            self._refused = True
            if not self._standings.live():
                self._standings.say(f"The remaining trials could not begin: {error}")
                self._standings.halt()
        return bool(self._standings.live())

    def conclude(self) -> None:
        standings, submitter = self._standings, self._submitter
        standings.conclude()
        keepers = [trial._keeper for trial in standings.trials]
        best = standings.best._keeper if standings.best else None
        folder, sent = submitter.shipment.folder, submitter.shipment.files
        for text in deliver_files(keepers, best, folder, sent, submitter.logdir):
            standings.say(text)

    def _add_trial(self) -> Trial:
        trials = self._standings.trials
        trial = self._submitter.new_trial(len(trials) + 1, self._plan.propose())
        with self._standings.lock:
            trials.append(trial)
        return trial

    def _next_trial(self) -> Trial | None:
        standings = self._standings
        waiting = next((trial for trial in standings.trials if trial._state == "waiting"), None)
        if standings.halted or not (waiting or len(standings.trials) < standings.total):
            return None
        if len(standings.live()) >= self._submitter.slots():
            return None
        return waiting or self._add_trial()

    def _launch(self, trial: Trial, on_progress: OnProgress = lambda sent, total: None) -> None:
        self._submitter.launch(trial, on_progress)
        try:
            self._submitter.write_hparams(trial)
        except OSError as error:
            self._standings.say(f"The values cannot be written for TensorBoard: {error.strerror}.")

    def _follow(self, trial: Trial) -> None:
        standings = self._standings
        standings.catch_up(trial)
        curve, record = trial._curve(standings.metric), trial._record
        if curve and self._plan.is_hopeless(trial._number, curve) and not trial._stop_wanted:
            # After its last epoch there is nothing left to save.
            trial._pruned = record.progress.epoch < (record.progress.epochs or math.inf)
            trial._stop_wanted = trial._pruned
        if record.state.ended:
            self._refused = False
            value = trial.value if trial._record.has_results else None
            self._plan.learn(trial._number, value, cut_short=record.state is State.STOPPED)
        elif (trial._stop_wanted or standings.halted) and not trial._stop_sent:
            trial._stop_sent = True
            # A lost scheduler ends the run by itself, with its own message.
            with contextlib.suppress(ClusterError):
                trial.run.stop()
