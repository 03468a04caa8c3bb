"""A connected cluster, and submitting cells to it."""

import atexit
import contextlib
import itertools
import random
import uuid
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, overload

from distributed import Client

from nbcluster import settings
from nbcluster.client.connect.connection import Connection, SchedulerLostError
from nbcluster.client.options import (
    ONE_WORKER,
    SEEDS,
    RunOptions,
    is_sweep,
    suggestion,
    whole_number,
)
from nbcluster.client.run import attaching
from nbcluster.client.run.handle import Keep, Run
from nbcluster.client.submit import logdirs
from nbcluster.client.submit.frameworks import framework_for
from nbcluster.client.submit.parsing import parse_cell
from nbcluster.client.submit.shipment import Shipment
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError, too_few_workers
from nbcluster.protocol.spec import Limits, RunSpec, blobs_of
from nbcluster.shipping.kinds import writers
from nbcluster.shipping.remote_values import RemoteValue

if TYPE_CHECKING:
    from nbcluster.client.sweep import Sweep

# Of ended runs, on this machine's disk.
_CHECKPOINTS_KEPT = 10


class Nodes(Protocol):
    """A scheduler and workers that we started, and so may resize and must stop."""

    def scale(self, workers: int) -> None:
        """Returns once that many have joined."""

    def close(self) -> None: ...


class Cluster:
    """Dask workers that run cells. `nbcluster.connect` or `nbcluster.start` makes it."""

    def __init__(
        self, client: Client, user: str, release: Callable[[], None], nodes: Nodes | None = None
    ) -> None:
        self._nodes = nodes
        self._connection = Connection(client)
        self._user, self._notebook = user, attaching.this_notebook()
        self._release = release
        self._runs: list[Run] = []
        self._closed = False
        atexit.register(self.close)
        writers.remember_folders()

    @property
    def client(self) -> Client:
        """The Dask client."""
        client: Client = self._connection.client
        return client

    @overload
    def submit(
        self, source: str, namespace: dict[str, Any] | None = None, *, sweep: Any, **flags: Any
    ) -> "Sweep": ...

    @overload
    def submit(self, source: str, namespace: dict[str, Any] | None = None, **flags: Any) -> Run: ...

    def submit(self, source: str, namespace: dict[str, Any] | None = None, **flags: Any) -> Any:
        """Start `source` on the workers, with the values that it reads from `namespace`.

        Returns once the inputs are sent, and never changes `namespace` or its objects. The flags
        are those of `%%cluster`, such as `workers=2` or `sync_every=8`. The result is a `Run`,
        or with `sweep=` a `Sweep`.
        """
        namespace = {} if namespace is None else namespace
        if is_sweep(flags):
            sweeps = import_module("nbcluster.client.sweep")
            return sweeps.Sweep(self, sweeps.Definition(source, flags), namespace)
        return self._submit(source, namespace, flags)

    def runs(self) -> list[Run]:
        """The runs submitted or attached through this connection, oldest first."""
        return list(self._runs)

    def attach(self, name: str | None = None) -> Run:
        """This user's latest run, or their latest of that name, also from an earlier kernel."""
        return self._attach(name, {}, in_place=False)

    def pull(self, name: str) -> Any:
        """Fetch the value of `name` that the latest run to assign it left on the workers."""
        for run in reversed(self._runs):
            if run._record.has_results and name in (values := run.result()):
                return self._pull(name, values[name], {})
        raise ClusterError(f"No run has assigned `{name}`.")

    def scale(self, n: int) -> None:
        """Grow or shrink a cluster that we started to `n` workers."""
        n = whole_number("The number of workers", n)
        if self._closed:
            raise ClusterError("This cluster is closed. Connect again.")
        if self._nodes is None:
            raise ClusterError(
                "Only a cluster that this notebook started can be resized from here. Start or "
                "stop workers where they run; they join and leave by themselves."
            )
        self._nodes.scale(n)

    def close(self) -> None:
        """Leave the cluster, and stop it if we started it. Otherwise our runs go on there."""
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        live = [run for run in self._runs if not run.state.ended]
        later = "" if self._nodes else " The run goes on there; `%cluster attach` rejoins it."
        for run in live:
            run._abandon(f"The cluster was disconnected.{later}")
        with contextlib.suppress(SchedulerLostError):
            for run in live if self._nodes else []:
                run._kill()
            self._connection.leave()
        self._release()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Cluster at {self._connection.address}{', closed' if self._closed else ''}>"

    def _submit(
        self,
        source: str,
        namespace: dict[str, Any],
        flags: dict[str, Any],
        *,
        in_place: bool = False,
        on_progress: OnProgress = lambda sent, total: None,
        shipment: Shipment | None = None,
        keep: Keep | None = None,
        sweep: str | None = None,
    ) -> Run:
        if self._closed:
            raise ClusterError("This cluster is closed. Connect again.")
        options = RunOptions.from_flags(flags)
        settings.check()
        for name in options.input:
            if name not in namespace:
                raise ClusterError(f"There is no variable `{name}` to send as an input.")
        for earlier in self.runs():
            if earlier._results:
                earlier._results.release_replaced(earlier._namespace)
        workers = (1, 1) if options.strategy in ONE_WORKER else options.workers
        present = len(self._connection.workers())
        if (fewest := workers[0] if workers else 1) > present:
            raise ClusterError(too_few_workers(fewest, present))
        for stale in [run for run in self._runs if run.state.ended][:-_CHECKPOINTS_KEPT]:
            stale._mirror.drop()
        run_id = uuid.uuid4().hex
        name = options.name or self._unused_name()
        filename = f"<cell {run_id[:8]}>"
        python, tree = parse_cell(source, filename)

        limit = settings.size("ship.limit")
        shipment = shipment or Shipment(tree, namespace, options.input, options.upload, limit)
        self._connection.upload(
            blobs_of(shipment.parcel, shipment.files), shipment.read, on_progress
        )
        logdir = logdirs.for_run(name, options, self._logdirs())
        is_inside = logdir.is_relative_to(shipment.folder)
        spec = RunSpec(
            id=run_id,
            name=name,
            user=self._user,
            kernel=self._connection.kernel,
            source=python,
            filename=filename,
            inputs=shipment.parcel,
            files=shipment.files,
            import_paths=shipment.import_paths,
            kept=self._kept_values(namespace),
            outputs=options.output,
            workers=workers,
            strategy=options.strategy,
            seed=random.randrange(SEEDS) if options.seed is None else options.seed,
            limits=_limits(),
            framework=framework_for(shipment, options),
            max_restarts=options.max_restarts,
            logdir=str(logdir.relative_to(shipment.folder)) if is_inside else None,
            cpu_devices=settings.count("cpu-devices"),
            in_place=in_place,
            step=options.step,
            sync_every=options.sync_every,
            compress=options.compress,
            sweep=sweep,
            notebook=self._notebook,
        )
        self._connection.submit(spec)
        run = Run(
            self._connection, spec, shipment.folder, logdir, namespace, shipment.anchors, keep
        )
        self._runs.append(run)
        return run

    def _pull(self, name: str, value: object, namespace: dict[str, Any]) -> Any:
        if not isinstance(value, RemoteValue):
            return value
        if not value.can_travel:
            raise ClusterError(
                f"`{name}` cannot leave the workers ({value.description}). In a %%cluster cell, "
                "assign the part that you need to a new name."
            )
        origin = value.origin
        flags = {"workers": origin.workers, "strategy": origin.strategy, "seed": 0}
        run = self._submit("", namespace | {name: value}, flags | {"input": name, "output": name})
        self._runs.remove(run)
        return run.result()[name]

    def _find_run(self, name: str | None) -> Run:
        if name and "/" in name:
            raise ClusterError(f"Only `%cluster stop` reaches another notebook's run, like {name}.")
        if not self._runs:
            raise ClusterError(
                "This kernel has no runs yet. Start one with a %%cluster cell, or bring an "
                "earlier kernel's here with `%cluster attach`."
            )
        for run in reversed(self._runs):
            if name in (None, run.name):
                return run
        names = dict.fromkeys(run.name for run in self._runs[-10:])
        raise ClusterError(f"There is no run named {name!r}. {suggestion(str(name), names)}")

    def _attach(self, name: str | None, namespace: dict[str, Any], *, in_place: bool) -> Run:
        known = [run for run in self._runs if name in (None, run.name)]
        try:
            runs, kernel = self._connection.summaries(), self._connection.kernel
            run_id = attaching.find_run(runs, name, self._user, self._notebook, kernel)
        except ClusterError:
            # Its checkpoint outlasts the scheduler, and with no name this kernel's own is meant.
            if known:
                return known[-1]
            raise
        if ours := [run for run in self._runs if run._id == run_id and not run._is_abandoned]:
            return ours[-1]
        spec = attaching.spec_of(self._connection, run_id)
        logdir = attaching.reuse_logdir(spec, self._logdirs())
        logdir = logdir or logdirs.for_run(spec.name, RunOptions(), self._logdirs())
        run = Run(self._connection, spec, Path.cwd(), logdir, namespace, None, in_place=in_place)
        self._runs.append(run)
        return run

    def _kept_values(self, namespace: dict[str, Any]) -> list[tuple[str, str]]:
        """What the trainers should go on holding: whatever has not been rebound since."""
        values = list(namespace.values())
        latest: dict[str, object] = {}
        for run in self._runs:
            if not run._in_place and run._results:
                latest |= run._results.values
        kept = (value for value in (*values, *latest.values()) if type(value) is RemoteValue)
        return [(value.origin.run, value.name) for value in kept]

    def _names_in_use(self) -> set[str]:
        """Those of earlier kernels too, whose runs could otherwise not be attached to."""
        earlier = (run for run in self._connection.summaries() if run.user == self._user)
        return {run.name for run in self._runs} | {run.name for run in earlier}

    def _unused_name(self) -> str:
        names = (f"run-{number}" for number in itertools.count(len(self._runs) + 1))
        return logdirs.unused_name(names, self._names_in_use())

    def _logdirs(self) -> set[Path]:
        return {run.logdir for run in self._runs}


def _limits() -> Limits:
    return Limits(
        return_bytes=settings.size("ship.return-limit"),
        output_characters=settings.size("output.keep"),
        start_seconds=settings.seconds("start-timeout"),
        stall_seconds=settings.seconds("stall-timeout"),
        wait_seconds=settings.seconds("recovery.wait"),
        replay_seconds=settings.seconds("recovery.replay"),
        checkpoint_seconds=settings.seconds("checkpoint.interval"),
        checkpoint_share=settings.share("checkpoint.share"),
        checkpoint_bytes=settings.size("checkpoint.limit"),
    )
