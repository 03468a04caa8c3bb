"""One user's connection to a cluster, and the runs that go through it."""

import atexit
import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from distributed import Client

from nbcluster import settings
from nbcluster.client.connect import gpu_memory
from nbcluster.client.connect.connection import Connection, SchedulerLostError
from nbcluster.client.connect.local import LocalNodes
from nbcluster.client.flags import suggestion, whole_number
from nbcluster.client.options import ONE_WORKER, SEEDS, RunOptions
from nbcluster.client.run import attaching
from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.tracker import RunTracker, TakeOutcome
from nbcluster.client.submit import imports, logdirs, variables
from nbcluster.client.submit.frameworks import framework_for, framework_in_use
from nbcluster.client.submit.packages import PackageSender
from nbcluster.client.submit.parsing import parse_cell
from nbcluster.client.submit.shipment import Shipment
from nbcluster.cluster.transfer import OnProgress
from nbcluster.packages import environment
from nbcluster.protocol.controls import Kill
from nbcluster.protocol.errors import ClusterError, too_few_workers
from nbcluster.protocol.orders import WarmUp
from nbcluster.protocol.spec import Limits, RunSpec, blobs_of
from nbcluster.protocol.summary import RunSummary
from nbcluster.shipping import random_state
from nbcluster.shipping.kinds import hooks
from nbcluster.shipping.remote_values import RemoteValue

# Of ended runs, on this machine's disk.
_CHECKPOINTS_KEPT = 10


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
        self._packages = PackageSender(self.connection)
        self.user, self.notebook = user, attaching.this_notebook()
        # What `%cluster connect` takes to come back here: an address, or the file that was named.
        self.target = self.connection.address
        self._release = release
        self.runs: list[RunTracker] = []
        self.is_closed = False
        atexit.register(self.close)
        gpu_memory.take_only_as_needed()
        hooks.install()
        random_state.watch()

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
        self.is_closed = True
        atexit.unregister(self.close)
        live = [run for run in self.runs if not run.state.ended]
        later = "" if self.nodes else " The run goes on there; `%cluster attach` rejoins it."
        for run in live:
            run.abandon(f"The cluster was disconnected.{later}", may_go_on=not self.nodes)
        with contextlib.suppress(SchedulerLostError):
            for run in live if self.nodes else []:
                run.kill()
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
        shipment: Shipment | None = None,
        take_outcome: TakeOutcome | None = None,
        sweep: str | None = None,
    ) -> RunTracker:
        if self.is_closed:
            raise ClusterError("This cluster is closed. Connect again.")
        settings.check()
        options.check_inputs(namespace)
        for earlier in list(self.runs):
            if earlier.results:
                earlier.results.release_replaced(earlier.namespace)
        workers = (1, 1) if options.strategy in ONE_WORKER else options.workers
        present = [worker.address for worker in self.connection.workers()]
        if (fewest := workers[0] if workers else 1) > len(present):
            raise ClusterError(too_few_workers(fewest, len(present)))
        for stale in [run for run in self.runs if run.state.ended][:-_CHECKPOINTS_KEPT]:
            stale.mirror.drop()
        run_id = uuid.uuid4().hex
        name = options.name or logdirs.next_name("run", self.names_in_use())
        filename = f"<cell {run_id[:8]}>"
        python, tree = parse_cell(source, filename)

        limit = settings.size("ship.limit")
        generators = random_state.capture() if options.seed is None else None
        if holder := generators and self._holder_of(generators):
            generators = None
        shipment = shipment or Shipment(
            tree, namespace, options.input, options.upload, limit, generators
        )
        framework = framework_for(shipment, options)
        if options.sync_batchnorm and framework != "tensorflow":
            raise ClusterError(
                "--sync-batchnorm is for Keras on CPUs and GPUs. In PyTorch, use "
                "torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)."
            )
        gpu_memory.give_back()
        packages = shipment.packages_under(framework)
        needs = self._packages.send_ahead(packages, shipment.editables, present, on_progress)
        self.connection.upload(
            blobs_of(shipment.parcel, shipment.files), shipment.read, on_progress
        )
        folder, logdir = shipment.folder, logdirs.for_run(name, options, self.logdirs())
        spec = RunSpec(
            id=run_id,
            name=name,
            user=self.user,
            kernel=self.connection.kernel,
            source=python,
            filename=filename,
            inputs=shipment.parcel,
            files=shipment.files,
            import_paths=shipment.import_paths,
            kept=self._remote_values(namespace),
            outputs=list(options.output),
            workers=workers,
            strategy=options.strategy,
            seed=random_state.draw_seed(SEEDS) if options.seed is None else options.seed,
            limits=_limits(),
            framework=framework,
            max_restarts=options.max_restarts,
            logdir=logdir.relative_to(folder).as_posix() if logdir.is_relative_to(folder) else None,
            cpu_devices=settings.count("cpu-devices"),
            in_place=in_place,
            can_prompt=in_place,
            step=options.step,
            sync_every=options.sync_every,
            compress=options.compress,
            sync_batchnorm=options.sync_batchnorm,
            sweep=sweep,
            notebook=self.notebook,
            needs=needs,
        )
        try:
            self.connection.submit(spec, variables.of_the_user())
            run = RunTracker(
                *(self.connection, spec, folder, logdir, namespace, shipment.anchors, take_outcome),
                supply=self._packages.supply,
            )
        except KeyboardInterrupt:
            # The scheduler may have it by now, and nobody would follow it.
            with contextlib.suppress(ClusterError):
                self.connection.control(run_id, Kill())
            raise
        run.generators, run.seedings = generators, random_state.seedings()
        if holder:
            run.notice(
                f"The run {holder.name} still has the notebook's seeded random generators, so this "
                "one follows a seed of its own. To choose it, seed them again or use --seed."
            )
        for notice in imports.replaced(packages, environment.current()) if needs else ():
            run.notice(notice)
        if isinstance(self.nodes, LocalNodes) and self.nodes.idle_gpus:
            run.notice(self.nodes.idle_gpus)
        self.runs.append(run)
        return run

    def _holder_of(self, generators: random_state.State) -> RunTracker | None:
        """A run that has yet to bring them back advanced. Two must not draw the same numbers."""
        mark = generators, random_state.seedings()
        alike = (run for run in self.runs if (run.generators, run.seedings) == mark)
        return next((run for run in alike if not run.state.ended or run.record.has_results), None)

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
        run = RunTracker(
            *(self.connection, spec, Path.cwd(), logdir, namespace, None, None, in_place, summary),
            supply=self._packages.supply,
        )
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

    def _remote_values(self, namespace: dict[str, Any]) -> list[tuple[str, str]]:
        """What the trainers should go on holding: whatever has not been rebound since."""
        values = list(namespace.values())
        latest: dict[str, object] = {}
        for run in self.runs:
            if not run.in_place and run.results:
                latest |= run.results.values
        remote = (value for value in (*values, *latest.values()) if type(value) is RemoteValue)
        return [(value.origin.run, value.name) for value in remote]

    def names_in_use(self) -> set[str]:
        """Those of earlier kernels too, whose runs could otherwise not be attached to."""
        earlier = (run for run in self.connection.summaries() if run.user == self.user)
        return {run.name for run in self.runs} | {run.name for run in earlier}

    def logdirs(self) -> set[Path]:
        return {run.logdir for run in self.runs}


def _warm_up(source: str = "") -> WarmUp:
    return WarmUp(framework_in_use(source), variables.of_the_user().read_at_import())


def _limits() -> Limits:
    return Limits(
        return_bytes=settings.size("ship.return-limit"),
        output_characters=settings.size("output.keep"),
        start_seconds=settings.seconds("start-timeout"),
        stall_seconds=settings.seconds("stall-timeout"),
        prompt_seconds=settings.seconds("prompt-timeout"),
        wait_seconds=settings.seconds("recovery.wait"),
        replay_seconds=settings.seconds("recovery.replay"),
        checkpoint_seconds=settings.seconds("checkpoint.interval"),
        checkpoint_share=settings.share("checkpoint.share"),
        checkpoint_bytes=settings.size("checkpoint.limit"),
    )
