"""Submitting trials, all from one copy of the notebook's values."""

import ast
import itertools
import random
import time
import uuid
from dataclasses import replace
from typing import Any

from nbcluster import settings
from nbcluster.client.flags import suggestion
from nbcluster.client.options import SEEDS, run_name
from nbcluster.client.run.eventfiles import write_hparams
from nbcluster.client.run.record import RunRecord
from nbcluster.client.session import Session
from nbcluster.client.submit import logdirs
from nbcluster.client.submit.shipment import Shipment
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.result_store import ResultStore, Shelf
from nbcluster.client.sweep.trial import TrialState
from nbcluster.client.sweep.values import Range
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError

_RECOUNT_SECONDS = 2


class Submitter:
    def __init__(
        self, session: Session, definition: Definition, namespace: dict[str, Any], in_place: bool
    ) -> None:
        self._session, self._definition = session, definition
        self._namespace, self._in_place = namespace, in_place
        options = definition.options
        self.name = options.name or _unused_name(session)
        # The name must have room for a trial's number.
        run_name("name", f"{self.name}.{definition.total}")
        self.logdir = logdirs.for_sweep(self.name, options, session.logdirs())
        self.seed = random.randrange(SEEDS) if options.seed is None else options.seed
        self._workers = options.workers or (1, 1)
        self.shipment = self._pack()
        # The shipment has the inputs, whatever the notebook has by now.
        self._options = replace(options, workers=self._workers, seed=self.seed, input=(), upload=())
        self._id, self._shelf = uuid.uuid4().hex, Shelf()
        self._slots, self._counted = 1, -float("inf")

    def new_trial(self, number: int, params: dict[str, Any]) -> TrialState:
        name = f"{self.name}.{number}"
        store = ResultStore(self._session.connection, self._shelf, self.logdir / name)
        return TrialState(number, params, store, RunRecord(name))

    def slots(self) -> int:
        """As many trials as the workers could run. More would only crowd a shared queue."""
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._slots = max(len(self._session.connection.workers()) // self._workers[0], 1)
            self._counted = time.monotonic()
        return self._slots

    def launch(self, trial: TrialState, on_progress: OnProgress = lambda sent, total: None) -> None:
        options = replace(self._options, name=trial.record.name, logdir=trial.store.logdir)
        trial.tracker = self._session.submit(
            self._definition.cell.fill(trial.params),
            self._namespace,
            options,
            in_place=self._in_place,
            on_progress=on_progress,
            shipment=self.shipment,
            take_outcome=trial.store,
            sweep=self._id,
        )

    def write_hparams(self, trial: TrialState) -> None:
        space = self._definition.space
        hparams = {n: v if _is_plain(space[n]) else repr(v) for n, v in trial.params.items()}
        write_hparams(trial.store.logdir, trial.run.id, hparams)

    def _pack(self) -> Shipment:
        definition, namespace = self._definition, self._namespace
        options, space = definition.options, definition.space
        for name in options.input:
            if name not in namespace and name not in space:
                raise ClusterError(f"There is no variable `{name}` to send as an input.")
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
    names = (f"sweep-{number}" for number in itertools.count(1))
    return logdirs.unused_name(names, taken)
