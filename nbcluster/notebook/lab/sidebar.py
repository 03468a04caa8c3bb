"""The kernel's end of the JupyterLab extension; see labextension/src/lab/protocol.ts."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import msgspec
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.connecting import connecting, current_session, open_session, open_sessions
from nbcluster.client.run import all_runs
from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.cluster.scheduler.plugin import WorkerStatus
from nbcluster.notebook import inbox
from nbcluster.notebook.lab import overview
from nbcluster.notebook.lab.transcripts import Transcripts
from nbcluster.notebook.panel import channel
from nbcluster.notebook.panel.clicks import give_control
from nbcluster.notebook.shell import in_thread
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Refused

logger = logging.getLogger(__name__)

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
        self._comm = _create_comm(target_name="nbcluster", comm_id=COMM_ID, primary=False)
        self._kernel: Any = shell.kernel  # type: ignore[attr-defined]
        self._transcripts = Transcripts(self._kernel)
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
        inbox.listeners[COMM_ID] = listen = lambda message: self._answer(message["content"]["data"])
        self._comm.on_msg(listen)
        self._kernel.comm_manager.register_comm(self._comm)
        self._transcripts.install()
        self._comm.send({"type": "loaded"})

    def _answer(self, message: dict[str, Any]) -> None:
        match message:
            case {"panel": str()}:
                channel.deliver(message)
                return
            case {"type": "watch", "workers": bool(in_view)}:
                if message.get("protocol") == channel.PROTOCOL:
                    channel.use_extension(self._post)
                self._lease_ends = time.monotonic() + WORKERS_LEASE_SECONDS * in_view
                self._resend = True
                if not self._watched:
                    self._watched = True
                    in_thread(self._send_changes)
            case {"type": "connect", "target": str(target), "workers": str(workers)}:
                self._begin("Connecting", lambda: self._connect(target, workers))
            case {"type": "disconnect"} if session := current_session():
                self._begin("Disconnecting", session.close)
            case {"type": "control" | "set", "run": str(run_id)}:
                self._post({"type": "taken"})
                for _, run in overview.listed_runs(open_sessions()):
                    if run.id == run_id:
                        self._control(run, message)
            case {"type": "stop_any", "run": str(run_id), "with_sweep": bool(with_sweep)}:
                in_thread(lambda: self._post(_stop_any(run_id, with_sweep=with_sweep)))
            case {"type": "outputs", "request": str(request), "since": int(since)}:
                if outputs := self._transcripts.outputs(request, since):
                    self._post(outputs)
            case {"type": "seen", "request": str(request), "version": int(version)}:
                self._transcripts.mark_seen(request, version)
        self._wake.set()

    def _post(self, message: dict[str, Any], buffers: Sequence[bytes] = ()) -> None:
        self._comm.send(message, buffers=list(buffers))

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
            try:
                # This encoder turns NaN into null; Jupyter's own would refuse it.
                state = msgspec.json.encode(self._state())
                if resend or state != sent:
                    self._post(msgspec.json.decode(sent := state))
            except Exception:
                # A thread that died would leave the page as it was for good.
                logger.debug("The sidebar could not be updated", exc_info=True)
            self._wake.wait(UPDATE_SECONDS)

    def _state(self) -> dict[str, Any]:
        # In this order, so that the end of "Connecting" is never seen without its result.
        activity, error, session = self._activity, self._error, current_session()
        folder, cluster = self._shell.starting_dir, None
        if session is None:
            self._workers = None
        else:
            try:
                self._refresh_workers(session)
                cluster = overview.describe_cluster(session, folder)
                self._error = error = ""
            except ClusterError as lost:
                self._workers, error = None, error or str(lost)
        return {
            "type": "state",
            "protocol": channel.PROTOCOL,
            "activity": activity,
            "error": error,
            "cluster": cluster,
            "workers": self._workers,
            "runs": [
                overview.describe_run(owner, run, session, folder) | {"refusal": self._refusal(run)}
                for owner, run in overview.listed_runs(open_sessions())
            ],
            "panels": list(channel.channels),
            "cells": self._transcripts.describe(),
        }

    def _refresh_workers(self, session: Session) -> None:
        now = time.monotonic()
        if now >= self._lease_ends and session.connection.client.status == "running":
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


def _stop_any(run_id: str, *, with_sweep: bool) -> dict[str, Any]:
    """A Stop button in the table of everyone's runs. Returns what to tell the user."""
    try:
        if (session := current_session()) is None:
            raise ClusterError("This notebook is not connected. Run its `%cluster connect` first.")
        connection, runs = session.connection, session.connection.summaries()
        if (run := next((run for run in runs if run.id == run_id), None)) is None:
            raise ClusterError("The cluster no longer holds that run.")
        label = all_runs.labels(runs)[run.id]
        if with_sweep and run.sweep:
            trials = [each for each in runs if each.sweep == run.sweep]
            all_runs.stop_with_sweeps(connection, trials, session.user)
            text = f"Stopping {label.rpartition('.')[0]}, which will begin no more trials."
        elif run.state.ended:
            text = f"{label} has already ended."
        else:
            all_runs.stop(connection, run, session.user)
            text = f"Stopping {label}. Its results go to its own notebook."
    except ClusterError as error:
        return {"type": "said", "text": str(error), "is_error": True}
    return {"type": "said", "text": text, "is_error": False}


def _create_comm(**arguments: Any) -> Any:
    """The package `comm` came with ipykernel 6.18."""
    if import_module("ipykernel").version_info < (6, 18):
        return import_module("ipykernel.comm").Comm(**arguments)
    return import_module("comm").create_comm(**arguments)
