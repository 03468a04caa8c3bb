"""The thread that keeps a sweep's trials going."""

import contextlib
import math
import threading
import time
import warnings
from typing import Any

from nbcluster.client.session import Session
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.plans import Grid, Plan, Search
from nbcluster.client.sweep.result_store import deliver_files
from nbcluster.client.sweep.standings import Standings
from nbcluster.client.sweep.submitter import Submitter
from nbcluster.client.sweep.trial import TrialState
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError, ClusterWarning
from nbcluster.protocol.events import State

POLL_SECONDS = 0.05


class SweepTracker:
    """Only its thread holds the `_Driver`, so that the inputs are freed as the sweep ends."""

    def __init__(
        self,
        session: Session,
        definition: Definition,
        namespace: dict[str, Any],
        *,
        in_place: bool = False,
        on_progress: OnProgress = lambda sent, total: None,
    ) -> None:
        submitter = Submitter(session, definition, namespace, in_place)
        self.standings = standings = Standings(submitter.name, definition)
        self._warned = in_place
        self._killed = False
        plan: Plan = Grid(definition.space)
        if definition.searches:
            plan = Search(definition.space, definition.metric, definition.total, submitter.seed)
        driver = _Driver(submitter, plan, standings)
        # Here, so that the caller gets any refusal, and the inputs are sent before it goes on.
        driver.begin(on_progress)
        name = f"nbcluster {submitter.name}"
        threading.Thread(target=self._drive, args=(driver,), name=name, daemon=True).start()

    def best(self, timeout: float | None = None) -> TrialState:
        if not self.standings.ended.wait(timeout):
            raise TimeoutError(
                f"The sweep {self.standings.name} is still running after {timeout} s."
            )
        if not self._warned:
            self._warned = True
            for text in self.standings.notices:
                warnings.warn(text, ClusterWarning, stacklevel=3)
        if self._killed:
            raise ClusterError("The sweep was killed. `sweep.table()` shows how far it came.")
        if self.standings.best is None:
            raise self.standings.why_no_best()
        return self.standings.best

    def kill(self) -> None:
        """End the trainers at once. Nothing comes to the notebook."""
        self._killed = True
        self.standings.halt()
        # Chosen first, since the cell abandons them if the scheduler is slow to answer.
        for run in [t.run for t in self.standings.begun() if not t.run.state.ended]:
            with contextlib.suppress(ClusterError):
                run.kill()

    def _drive(self, driver: "_Driver") -> None:
        try:
            while driver.advance():
                time.sleep(POLL_SECONDS)
            if not self._killed:
                driver.conclude()
        except Exception as error:
            # Whatever went wrong, nobody may be left waiting.
            self.standings.say(f"The sweep could not go on: {error!r}")
            self.kill()
        finally:
            self.standings.ended.set()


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
        stores = [trial.store for trial in standings.trials]
        best = standings.best.store if standings.best else None
        folder, sent = submitter.shipment.folder, submitter.shipment.files
        for text in deliver_files(stores, best, folder, sent, submitter.logdir):
            standings.say(text)

    def _add_trial(self) -> TrialState:
        trials = self._standings.trials
        trial = self._submitter.new_trial(len(trials) + 1, self._plan.propose())
        with self._standings.lock:
            trials.append(trial)
        return trial

    def _next_trial(self) -> TrialState | None:
        standings = self._standings
        waiting = next((trial for trial in standings.trials if trial.state == "waiting"), None)
        if standings.halted or not (waiting or len(standings.trials) < standings.total):
            return None
        if len(standings.live()) >= self._submitter.slots():
            return None
        return waiting or self._add_trial()

    def _launch(
        self, trial: TrialState, on_progress: OnProgress = lambda sent, total: None
    ) -> None:
        self._submitter.launch(trial, on_progress)
        try:
            self._submitter.write_hparams(trial)
        except OSError as error:
            self._standings.say(f"The values cannot be written for TensorBoard: {error.strerror}.")

    def _follow(self, trial: TrialState) -> None:
        standings = self._standings
        standings.catch_up(trial)
        curve, record = trial.curve(standings.metric), trial.record
        if curve and self._plan.is_hopeless(trial.number, curve) and not trial.stop_wanted:
            # After its last epoch there is nothing left to save.
            trial.pruned = record.progress.epoch < (record.progress.epochs or math.inf)
            trial.stop_wanted = trial.pruned
        if record.state.ended:
            self._refused = False
            value = trial.value if trial.record.has_results else None
            self._plan.learn(trial.number, value, cut_short=record.state is State.STOPPED)
        elif (trial.stop_wanted or standings.halted) and not trial.stop_sent:
            trial.stop_sent = True
            # A lost scheduler ends the run by itself, with its own message.
            with contextlib.suppress(ClusterError):
                trial.run.stop()
