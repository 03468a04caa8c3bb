"""The public face of a connected cluster."""

from typing import Any, overload

from distributed import Client

from nbcluster.client.handles import one_for_each
from nbcluster.client.options import RunOptions
from nbcluster.client.run.handle import Run, run_handle
from nbcluster.client.session import Session
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.driver import Driver
from nbcluster.client.sweep.handle import Sweep
from nbcluster.protocol.errors import ClusterError


class Cluster:
    """Dask workers that run cells. `connect` or `start` makes it, and `with` closes it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def client(self) -> Client:
        """The Dask client."""
        return self._session.connection.client

    @overload
    def submit(
        self, source: str, namespace: dict[str, Any] | None = None, *, sweep: Any, **flags: Any
    ) -> Sweep: ...

    @overload
    def submit(self, source: str, namespace: dict[str, Any] | None = None, **flags: Any) -> Run: ...

    def submit(
        self, source: str, namespace: dict[str, Any] | None = None, **flags: Any
    ) -> Run | Sweep:
        """Start a cell on the workers, and return once its inputs are sent.

        Args:
            source: The cell's code.
            namespace: The variables that it may read. Neither they nor the dict are changed.
            **flags: Those of `%%cluster` but `background`, as in `workers=2` or `sync_every=8`.

        Returns:
            The `Run`, or with `sweep=` the `Sweep`.

        Raises:
            ClusterError: If a flag or the syntax is wrong, a value cannot be sent, or the cluster
                has too few workers.
        """
        namespace, options = {} if namespace is None else namespace, RunOptions.from_flags(flags)
        if options.is_sweep:
            definition = Definition(source, options)
            return Sweep(Driver(self._session, definition, namespace, in_place=False).start())
        return run_handle(self._session.submit(source, namespace, options))

    def runs(self) -> list[Run]:
        """Return the runs submitted or attached through this connection, oldest first."""
        return [run_handle(run) for run in self._session.runs]

    def attach(self, name: str | None = None) -> Run:
        """Return one of this user's runs, also from an earlier kernel.

        Args:
            name: The latest run of this name is meant. None means the latest of all.

        Raises:
            ClusterError: If there is no such run, or several notebooks have one.
        """
        return run_handle(self._session.attach(name, {}, in_place=False))

    def pull(self, name: str) -> Any:
        """Fetch and return a value that stayed on the workers.

        Args:
            name: A variable. The latest run that assigned it gives the value.

        Raises:
            ClusterError: If no run has assigned it, or it cannot leave the workers.
        """
        for run in reversed(self._session.runs):
            if run.record.has_results and name in (values := run_handle(run).result()):
                return self._session.pull(name, values[name], {})
        raise ClusterError(f"No run has assigned `{name}`.")

    def scale(self, n: int) -> None:
        """Grow or shrink the cluster, and wait until it has that size.

        Args:
            n: How many workers in all.

        Raises:
            ClusterError: If this process did not start the cluster, or it cannot have that size.
        """
        self._session.scale(n)

    def close(self) -> None:
        """Leave the cluster, and stop it if this process started it. Otherwise runs go on there."""
        self._session.close()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        closed = ", closed" if self._session.is_closed else ""
        return f"<Cluster at {self._session.connection.address}{closed}>"


cluster_handle = one_for_each(Cluster)
