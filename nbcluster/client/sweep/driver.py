"""Submitting, pruning and stopping trials, all from one copy of the notebook's values."""

import ast
import contextlib
import math
import random
import threading
import time
import uuid
from dataclasses import replace
from typing import Any

from nbcluster import settings
from nbcluster.client.filenames import folder_name
from nbcluster.client.flags import suggestion
from nbcluster.client.options import SEEDS, run_name
from nbcluster.client.run.eventfiles import write_hparams
from nbcluster.client.run.record import RunRecord
from nbcluster.client.session import Session
from nbcluster.client.submit import logdirs
from nbcluster.client.submit.shipment import Shipment
from nbcluster.client.submitting.cell_runs import Trial
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.plans import Grid, Search
from nbcluster.client.sweep.result_store import ResultStore, Shelf, deliver_files
from nbcluster.client.sweep.standings import Standings
from nbcluster.client.sweep.trial import TrialState
from nbcluster.client.sweep.values import Range
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import State

POLL_SECONDS, _RECOUNT_SECONDS = 0.05, 2


class Driver:
    """All calls to the scheduler are made here, and none under the standings' lock."""

    def __init__(
        self, session: Session, definition: Definition, namespace: dict[str, Any], in_place: bool
    ) -> None:
        self._session, self._definition = session, definition
        self._namespace, self._in_place = namespace, in_place
        options, space, total = definition.options, definition.space, definition.total
        name = options.name or _unused_name(session)
        self.standings = Standings(name, definition, warns=not in_place)
        # The name must have room for a trial's number.
        run_name("name", f"{name}.{total}")
        self._logdir = logdirs.for_sweep(name, options, session.logdirs())
        seed = random.randrange(SEEDS) if options.seed is None else options.seed
        self._workers, self._shipment = options.workers or (1, 1), _pack(definition, namespace)
        # The shipment has the inputs, whatever the notebook has by now.
        self._options = replace(options, workers=self._workers, seed=seed, input=(), upload=())
        self._id, self._shelf = uuid.uuid4().hex, Shelf()
        self._slots, self._counted = 1, -math.inf
        # A refusal, such as for too few workers, may pass once a trial of ours has ended.
        self._refused = False
        searches = definition.searches
        self._plan = Search(space, definition.metric, total, seed) if searches else Grid(space)
        # A search chooses each trial's values as late as it can.
        for _ in range(1 if searches else total):
            self._add_trial()

    def start(self, on_progress: OnProgress | None = None) -> Standings:
        """Then only its thread holds the driver, so that the inputs are freed as the sweep ends."""
        # Here, so that the caller gets any refusal, and the inputs are sent before it goes on.
        self._launch(self.standings.trials[0], on_progress)
        name = f"nbcluster {self.standings.name}"
        threading.Thread(target=self._drive, name=name, daemon=True).start()
        return self.standings

    def _drive(self) -> None:
        try:
            while self._advance():
                time.sleep(POLL_SECONDS)
            if not self.standings.killed:
                self._conclude()
        except Exception as error:
            # Whatever went wrong, nobody may be left waiting.
            if not self.standings.killed:
                self.standings.say(f"The sweep could not go on: {error!r}")
            kill(self.standings)
        finally:
            self.standings.ended.set()

    def _advance(self) -> bool:
        """Returns whether there is more to do."""
        for trial in self.standings.live():
            self._follow(trial)
        try:
            while not self._refused and (waiting := self._next_trial()):
                self._launch(waiting)
        except ClusterError as error:
            self._refused = True
            if not self.standings.live():
                self.standings.say(f"The remaining trials could not begin: {error}")
                self.standings.halt()
        return bool(self.standings.live())

    def _launch(self, trial: TrialState, on_progress: OnProgress | None = None) -> None:
        trial.tracker = self._session.submit(
            self._definition.cell.fill(trial.params),
            self._namespace,
            replace(self._options, name=trial.record.name, logdir=trial.store.logdir),
            in_place=self._in_place,
            on_progress=on_progress,
            trial=Trial(self._id, self._shipment, trial.store.take),
        )
        space = self._definition.space
        hparams = {n: v if _is_plain(space[n]) else repr(v) for n, v in trial.params.items()}
        try:
            write_hparams(trial.store.logdir, trial.run.id, hparams)
        except OSError as error:
            self.standings.say(f"The values cannot be written for TensorBoard: {error.strerror}.")

    def _conclude(self) -> None:
        (standings := self.standings).conclude()
        stores = [trial.store for trial in standings.begun() if not trial.run.is_abandoned]
        best = standings.best.store if standings.best else None
        folder, sent = self._shipment.folder, self._shipment.files
        for text in deliver_files(stores, best, folder, sent, self._logdir, standings.permit):
            standings.say(text)

    def _add_trial(self) -> TrialState:
        number = len(self.standings.trials) + 1
        name = f"{self.standings.name}.{number}"
        logdir = self._logdir / f"{folder_name(self.standings.name)}.{number}"
        store = ResultStore(self._session.connection, self._shelf, logdir)
        trial = TrialState(number, self._plan.propose(), store, RunRecord(name))
        with self.standings.lock:
            self.standings.trials.append(trial)
        return trial

    def _next_trial(self) -> TrialState | None:
        standings = self.standings
        waiting = next((trial for trial in standings.trials if trial.state == "waiting"), None)
        if standings.halted or not (waiting or len(standings.trials) < standings.total):
            return None
        # As many trials as the workers could run. More would only crowd a shared queue.
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._slots = max(len(self._session.connection.workers()) // self._workers[0], 1)
            self._counted = time.monotonic()
        return (waiting or self._add_trial()) if len(standings.live()) < self._slots else None

    def _follow(self, trial: TrialState) -> None:
        standings = self.standings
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


def kill(standings: Standings) -> None:
    """End the trainers at once."""
    standings.permit.withdraw()
    standings.halt()
    # Chosen first, since the cell abandons them if the scheduler is slow to answer.
    for run in [trial.run for trial in standings.begun() if not trial.run.state.ended]:
        with contextlib.suppress(ClusterError):
            run.kill()


def _pack(definition: Definition, namespace: dict[str, Any]) -> Shipment:
    options, space = definition.options, definition.space
    options.check_inputs({*namespace, *space})
    # With all the values at once, so that the files that any of them names are sent.
    every = {name: values if isinstance(values, list) else 0 for name, values in space.items()}
    tree = ast.parse(definition.cell.fill(every))
    tree.body += _strings_of(list(every.values()))
    limit = settings.size("ship.limit")
    shipment = Shipment(tree, namespace, options.input, options.upload, limit)
    definition.cell.check_functions(shipment.sent, namespace)
    read = shipment.reached | definition.cell.reads
    for name in space:
        if name not in read:
            hint = suggestion(name, read)
            raise ClusterError(
                f"Neither the cell nor its functions read `{name}`, so all its values would "
                f"give the same trial. {hint if hint.endswith('?') else 'Use it in the cell.'} "
                f"If it is read in a way that cannot be seen, add `-i {name}`."
            )
    return shipment


def _strings_of(values: object) -> list[ast.stmt]:
    """A statement for each string, since compiling hides those in nested constants."""
    nodes = ast.walk(ast.parse(repr(values)))
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    return ast.parse("\n".join(f"_ = {text!r}" for text in texts)).body


def _is_plain(values: list[Any] | Range) -> bool:
    """TensorBoard takes a column of numbers, of text or of booleans."""
    types = {float} if isinstance(values, Range) else set(map(type, values))
    return types <= {int, float} or types in ({str}, {bool})


def _unused_name(session: Session) -> str:
    taken = {name.rpartition(".")[0] for name in session.names_in_use()}
    return logdirs.next_name("sweep", taken)
