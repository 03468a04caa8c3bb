"""The kernel's end of the JupyterLab extension; see labextension/src/lab/protocol.ts."""

import threading
import time
from collections.abc import Callable
from typing import Any

import comm
import msgspec
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.connecting import connecting, current_session, open_session
from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.cluster.scheduler.plugin import WorkerStatus
from nbcluster.notebook.lab import overview
from nbcluster.notebook.panel import outputs
from nbcluster.notebook.panel.clicks import give_control
from nbcluster.notebook.shell import in_thread
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Refused

# Both ends know the comm's id, so neither opens it. A reloaded page could not ask for the id while
# a cell runs, and a frontend without the extension would report an unknown target.
COMM_ID = "nbcluster-sidebar"
UPDATE_SECONDS = 0.3
WORKERS_SECONDS = 1.0
# The workers' figures never stop changing, and traffic keeps an idle kernel from being culled. So
# they are sent only for this long after a page last said that they are in view.
WORKERS_LEASE_SECONDS = 90


class Sidebar:
    """Sends the cluster's state whenever it changes, from a thread, so also while a cell blocks."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._comm = comm.create_comm(target_name="nbcluster", comm_id=COMM_ID, primary=False)
        self._watched = False
        self._wake = threading.Event()
        self._resend = False
        self._activity = self._error = ""
        self._workers: list[WorkerStatus] | None = None
        self._workers_due = self._lease_ends = 0.0
        # For runs controlled from the sidebar: events read so far, and why the last control failed.
        self._seen: dict[str, int] = {}
        self._refusals: dict[str, str] = {}

    def open(self) -> None:
        self._comm.on_msg(lambda message: self._answer(message["content"]["data"]))
        comm.get_comm_manager().register_comm(self._comm)
        self._shell.events.register("pre_run_cell", outputs.forget_cell)
        self._comm.send({"type": "loaded"})

    def _answer(self, message: dict[str, Any]) -> None:
        match message:
            case {"type": "watch", "workers": bool(in_view)}:
                self._lease_ends = time.monotonic() + WORKERS_LEASE_SECONDS * in_view
                self._resend = True
                if not self._watched:
                    self._watched = True
                    in_thread(self._send_changes)
            case {"type": "connect", "target": str(target), "workers": str(workers)}:
                self._begin("Connecting", lambda: self._connect(target, workers))
            case {"type": "disconnect"} if session := current_session():
                self._begin("Disconnecting", session.close)
            case {"type": "control" | "set", "run": str(run_id)} if session := current_session():
                for run in session.runs:
                    if run.id == run_id:
                        self._control(run, message)
            case {"type": "output", "panel": str(panel)} if output := outputs.by_panel.get(panel):
                self._comm.send({"type": "output", "panel": panel, **vars(output)})
        self._wake.set()

    def _begin(self, activity: str, work: Callable[[], None]) -> None:
        """This takes seconds, for which the kernel should not be held up."""

        def finish() -> None:
            try:
                with connecting:
                    work()
            except Exception as error:
                # No cell is there to show it.
                self._error = str(error) or repr(error)
            finally:
                self._activity = ""
                self._wake.set()

        if not self._activity:
            self._activity, self._error = activity, ""
            in_thread(finish)

    def _connect(self, target: str, workers: str) -> None:
        if workers and not workers.isdecimal():
            raise ClusterError(f"Workers must be a whole number, not {workers!r}.")
        named = self._shell.user_ns.get(target, target) if target else None
        open_session(named, int(workers) if workers else None)

    def _control(self, run: RunTracker, message: dict[str, Any]) -> None:
        self._seen[run.id] = len(run.events_from(0))
        self._refusals[run.id] = ""
        try:
            give_control(run_handle(run), message)
        except ClusterError as error:
            self._refusals[run.id] = str(error)

    def _send_changes(self) -> None:
        sent = b""
        while True:
            self._wake.clear()
            resend, self._resend = self._resend, False
            # This encoder turns NaN into null; Jupyter's own would refuse it.
            state = msgspec.json.encode(self._state())
            if resend or state != sent:
                self._comm.send(msgspec.json.decode(sent := state))
            self._wake.wait(UPDATE_SECONDS)

    def _state(self) -> dict[str, Any]:
        # In this order, so that the end of "Connecting" is never seen without its result.
        activity, error, session = self._activity, self._error, current_session()
        folder = self._shell.starting_dir
        if session:
            self._error = error = ""
            try:
                self._refresh_workers(session)
            except ClusterError as lost:
                self._workers, error = None, str(lost)
        else:
            self._workers = None
        return {
            "type": "state",
            "activity": activity,
            "error": error,
            "cluster": session and overview.describe_cluster(session.connection, folder),
            "workers": self._workers,
            "runs": [
                overview.describe_run(run, folder) | {"refusal": self._refusal(run)}
                for run in (overview.listed_runs(session) if session else [])
            ],
            "panels": [
                {"id": panel, "cell": output.cell, "final": output.final}
                for panel, output in outputs.by_panel.copy().items()
            ],
        }

    def _refresh_workers(self, session: Session) -> None:
        now = time.monotonic()
        if now >= self._lease_ends:
            self._workers = None
        elif self._workers is None or now >= self._workers_due:
            self._workers = session.connection.workers()
            self._workers_due = now + WORKERS_SECONDS

    def _refusal(self, run: RunTracker) -> str:
        if run.state.ended or run.id not in self._seen:
            return ""
        events = run.events_from(seen := self._seen[run.id])
        self._seen[run.id] = seen + len(events)
        for event in events:
            if isinstance(event, Refused):
                self._refusals[run.id] = event.reason
        return self._refusals.get(run.id, "")
