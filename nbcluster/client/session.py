"""One user's connection to a cluster, and the runs that go through it."""

import atexit
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from distributed import Client

from nbcluster.client.connect import gpu_memory
from nbcluster.client.connect.connection import Connection, SchedulerLostError
from nbcluster.client.connect.local import LocalNodes
from nbcluster.client.flags import suggestion, whole_number
from nbcluster.client.options import RunOptions
from nbcluster.client.run import attaching
from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.stored import finding
from nbcluster.client.submit import logdirs, variables
from nbcluster.client.submit.frameworks import framework_in_use
from nbcluster.client.submitting.again import submit_again
from nbcluster.client.submitting.cell_runs import CellRun, Trial
from nbcluster.client.submitting.forks import Fork
from nbcluster.client.submitting.submitter import Submitter
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import WarmUp
from nbcluster.protocol.spec import RunSpec
from nbcluster.protocol.summary import RunSummary
from nbcluster.shipping import random_state
from nbcluster.shipping.kinds import hooks
from nbcluster.shipping.remote_values import RemoteValue

# For a run's last checkpoint to be stored, as the kernel leaves.
_LEAVING_SECONDS = 60


class Nodes(Protocol):
    """A scheduler and workers that we started, and so may resize and must stop."""

    def scale(self, workers: int) -> None:
        """Returns once that many have joined."""

    def close(self) -> None: ...


class Session:
    """What the magics work with. Users get a `Cluster`, which wraps it."""

    def __init__(
        self, client: Client, user: str, release: Callable[[], None], nodes: Nodes | None = None
    ) -> None:
        self.nodes = nodes
        self.connection = Connection(client, warm_up=_warm_up())
        self.connection.may_come_back = nodes is None
        self.user, self.notebook = user, attaching.this_notebook()
        # What `%cluster connect` takes to come back here: an address, or the file that was named.
        self.target = self.connection.address
        self._release = release
        self._submitter = submitter = Submitter(self.connection, user, self.notebook)
        self.runs, self.supply = submitter.runs, submitter.cells.packages.supply
        self.names_in_use, self.logdirs = submitter.names_in_use, submitter.logdirs
        atexit.register(self.close)
        gpu_memory.take_only_as_needed()
        hooks.install()
        random_state.watch()

    @property
    def is_closed(self) -> bool:
        return self._submitter.is_closed

    def warm_up(self, source: str = "") -> None:
        """The workers load a framework while the notebook does. `source` is about to run here."""
        self.connection.warm_up(_warm_up(source))

    def scale(self, n: int) -> None:
        n = whole_number("The number of workers", n)
        if self.is_closed:
            raise ClusterError("This cluster is closed. Connect again.")
        if self.nodes is None:
            raise ClusterError(
                "Only a cluster that this notebook started can be resized from here. Start or "
                "stop workers where they run; they join and leave by themselves."
            )
        self.nodes.scale(n)

    def close(self) -> None:
        if self.is_closed:
            return
        self._submitter.is_closed = True
        atexit.unregister(self.close)
        live = [run for run in self.runs if not run.state.ended]
        later = "" if self.nodes else " The run goes on there; `%cluster attach` rejoins it."
        for run in live:
            run.abandon(f"The cluster was disconnected.{later}", may_go_on=not self.nodes)
        with contextlib.suppress(SchedulerLostError):
            for run in live if self.nodes else []:
                run.kill()
            for run in self.runs:
                run.storing.flush(_LEAVING_SECONDS, close=True)
            self.connection.leave()
        self._release()

    def submit(
        self,
        source: str,
        namespace: dict[str, Any],
        options: RunOptions,
        *,
        in_place: bool = False,
        on_progress: OnProgress | None = None,
        trial: Trial | None = None,
    ) -> RunTracker:
        cell = source, namespace, options, in_place, on_progress, trial
        run = CellRun(self._submitter, self, *cell).submit()
        if isinstance(self.nodes, LocalNodes) and self.nodes.idle_gpus:
            run.notice(self.nodes.idle_gpus)
        return run

    def fork(self, parent: RunTracker, epoch: int, **changes: Any) -> RunTracker:
        fork = Fork(epoch, **changes)
        reached = min(fork.epoch, parent.record.progress.completed_epochs)
        if not (stored := parent.storing.open_with(reached)):
            raise ClusterError(
                f"{parent.name} is not stored, so it cannot be forked. A run is stored once it has "
                "trained, if its log folder can be written and nbcluster.store.runs is on."
            )
        return fork.submit(self._submitter, self, stored, parent.namespace)

    def fork_named(self, name: str | None, namespace: dict[str, Any], **changes: Any) -> RunTracker:
        """Of this kernel's runs, or else of the stored ones. Its results are for `namespace`."""
        own = (run for run in reversed(self.runs) if name in (None, run.name))
        if parent := next((run for run in own if name or run.record.progress.epochs), None):
            fork = parent.fork(in_place=True, **changes)
            fork.namespace = namespace
            return fork
        wanted, stored = Fork(in_place=True, **changes), finding.named_or_latest(name)
        return wanted.submit(self._submitter, self, stored, namespace)

    def submit_again(self, run: RunTracker, send_inputs: Callable[[], None]) -> RunSpec:
        return submit_again(self._submitter, run, send_inputs)

    def pull(self, name: str, value: object, namespace: dict[str, Any]) -> Any:
        if not isinstance(value, RemoteValue):
            return value
        if not value.can_travel:
            raise ClusterError(
                f"`{name}` cannot leave the workers ({value.description}). In a %%cluster cell, "
                "assign the part that you need to a new name."
            )
        origin = value.origin
        workers = origin.workers, origin.workers
        options = RunOptions(
            workers, "pull", seed=0, strategy=origin.strategy, input=[name], output=[name]
        )
        run = self.submit("", namespace | {name: value}, options)
        self.runs.remove(run)
        return run_handle(run).result()[name]

    def find_run(self, name: str | None) -> RunTracker:
        if name and "/" in name:
            raise ClusterError(f"Only `%cluster stop` reaches another notebook's run, like {name}.")
        if not self.runs:
            raise ClusterError(
                "This kernel has no runs yet. Start one with a %%cluster cell, or bring an "
                "earlier kernel's here with `%cluster attach`."
            )
        for run in reversed(self.runs):
            if name in (None, run.name):
                return run
        names = dict.fromkeys(run.name for run in self.runs[-10:])
        raise ClusterError(f"There is no run named {name!r}. {suggestion(str(name), names)}")

    def attach(self, name: str | None, namespace: dict[str, Any], *, in_place: bool) -> RunTracker:
        known = [run for run in self.runs if name in (None, run.name)]
        try:
            runs, kernel = self.connection.summaries(), self.connection.kernel
            run_id = attaching.find_run(runs, name, self.user, self.notebook, kernel)
        except ClusterError:
            # Its checkpoint outlasts the scheduler, and with no name this kernel's own is meant.
            if known:
                return known[-1]
            raise
        if ours := [run for run in self.runs if run.id == run_id and not run.is_abandoned]:
            return ours[-1]
        spec = attaching.spec_of(self.connection, run_id)
        logdir = attaching.reuse_logdir(spec, self.logdirs())
        logdir = logdir or logdirs.for_run(spec.name, RunOptions(), self.logdirs())
        summary = next(run for run in runs if run.id == run_id)
        spec, history = finding.for_attaching(spec, logdir)
        given = self, spec, Path.cwd(), logdir, namespace, None
        run = RunTracker(*given, in_place=in_place, summary=summary, history=history)
        self.runs.append(run)
        return run

    def held_runs(self) -> list[RunSummary]:
        """Everyone's. A lost scheduler holds none."""
        try:
            return self.connection.summaries()
        except SchedulerLostError:
            return []

    def elsewhere(self, runs: list[RunSummary]) -> list[RunSummary]:
        """Those of other kernels, past or present, that are not attached here."""
        here = {run.id for run in self.runs}
        return [run for run in runs if run.id not in here and run.kernel != self.connection.kernel]


def _warm_up(source: str = "") -> WarmUp:
    return WarmUp(framework_in_use(source), variables.of_the_user().read_at_import())
