"""A session's runs, and the last step in starting any of them."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nbcluster import settings
from nbcluster.client.connect.connection import Connection
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.stored.origins import Start
from nbcluster.client.stored.places import Places
from nbcluster.client.submit import variables
from nbcluster.client.submit.cells import CellSender
from nbcluster.protocol.controls import Kill
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import RunSpec
from nbcluster.shipping.remote_values import RemoteValue

# Of ended runs, on this machine's disk.
_CHECKPOINTS_KEPT = 10


class Submitter:
    def __init__(self, connection: Connection, user: str, notebook: str) -> None:
        self.connection, self.user, self.notebook = connection, user, notebook
        self.cells, self.places = CellSender(connection, user, notebook), Places(connection)
        self.runs: list[RunTracker] = []
        self.is_closed = False

    def make_ready(self) -> None:
        if self.is_closed:
            raise ClusterError("This cluster is closed. Connect again.")
        settings.check()
        for earlier in list(self.runs):
            if earlier.results:
                earlier.results.release_replaced(earlier.namespace)
        for stale in [run for run in self.runs if run.state.ended][:-_CHECKPOINTS_KEPT]:
            stale.mirror.drop()

    def placed(self, spec: RunSpec, logdir: Path, namespace: dict[str, Any]) -> RunSpec:
        """As this kernel's, with its event files in `logdir`."""
        folder = Path.cwd()
        return replace(
            spec,
            user=self.user,
            kernel=self.connection.kernel,
            notebook=self.notebook,
            kept=list(dict.fromkeys([*spec.kept, *self._remote_values(namespace)])),
            logdir=logdir.relative_to(folder).as_posix() if logdir.is_relative_to(folder) else None,
        )

    def start(
        self,
        spec: RunSpec,
        start: Start | None,
        track: Callable[[], RunTracker],
        notices: Sequence[str] = (),
    ) -> RunTracker:
        try:
            self.connection.submit(
                spec, variables.of_the_user(), start.checkpoint if start else None
            )
            run = track()
        except KeyboardInterrupt:
            # The scheduler may have it by now, and nobody would follow it.
            with contextlib.suppress(ClusterError):
                self.connection.control(spec.id, Kill())
            raise
        for text in (*(start.notices if start else ()), *notices):
            run.notice(text)
        self.runs.append(run)
        return run

    def names_in_use(self) -> set[str]:
        """Those of earlier kernels too, whose runs could otherwise not be attached to."""
        earlier = (run for run in self.connection.summaries() if run.user == self.user)
        return {run.name for run in self.runs} | {run.name for run in earlier}

    def logdirs(self) -> set[Path]:
        return {run.logdir for run in self.runs}

    def _remote_values(self, namespace: dict[str, Any]) -> list[tuple[str, str]]:
        """What the trainers should go on holding: whatever has not been rebound since."""
        values = list(namespace.values())
        latest: dict[str, object] = {}
        for run in self.runs:
            if not run.in_place and run.results:
                latest |= run.results.values
        remote = (value for value in (*values, *latest.values()) if type(value) is RemoteValue)
        return [(value.origin.run, value.name) for value in remote]
