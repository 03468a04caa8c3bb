"""The cluster and its runs, as the sidebar and the status bar show them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from nbcluster.client.connect.connection import Connection
from nbcluster.client.dask_client import in_time
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.client.submit.logdirs import LOG_ROOT
from nbcluster.notebook.panel.rejoin import rejoin_cell
from nbcluster.notebook.panel.status import failure_line
from nbcluster.protocol.events import Progress

MOST_ENDED_RUNS = 10

_NO_DASHBOARD = {"dashboard": "", "has_bokeh": False}
_dashboards: WeakKeyDictionary[Connection, dict[str, Any]] = WeakKeyDictionary()


def describe_cluster(session: Session, notebook_folder: str) -> dict[str, Any]:
    return {
        "address": session.connection.address,
        "user": session.user,
        # Disconnecting stops the workers, and so ends their runs.
        "is_ours": bool(session.nodes),
        "logs": _folder(LOG_ROOT, notebook_folder),
        **_dashboard(session.connection),
    }


def listed_runs(sessions: Sequence[Session]) -> list[tuple[Session, RunTracker]]:
    """Every live run, and the latest to end. Oldest first."""
    # One that was attached again takes the place of its detached self.
    runs = {run.id: (session, run) for session in sessions for run in list(session.runs)}
    ended = [run for _, run in runs.values() if run.ended_at]
    left_out = set(sorted(ended, key=lambda run: run.ended_at or 0)[:-MOST_ENDED_RUNS])
    return [(session, run) for session, run in runs.values() if run not in left_out]


def describe_run(
    session: Session, run: RunTracker, current: Session | None, notebook_folder: str
) -> dict[str, Any]:
    # Under the run's lock, so that an ended run is never seen without its outcome.
    with run.changed:
        record = run.record
        return {
            "id": run.id,
            "name": run.name,
            "state": record.shown_state,
            "progress": record.progress if record.progress != Progress() else None,
            "workers": run.workers,
            "queued": record.queued if record.state == "queued" else None,
            "is_trial": run.is_trial,
            "seconds": run.ended_at and run.ended_at - run.started_at,
            "failure": failure_line(record),
            "recovery": " ".join(record.recovery),
            "rejoin": rejoin_cell(session, run) if record.is_detached else "",
            "elsewhere": "" if session is current else place_of(session),
            "logs": _folder(run.logdir, notebook_folder) if record.series else None,
        }


def place_of(session: Session) -> str:
    return f"as {session.user} on {session.connection.address}"


def _dashboard(connection: Connection) -> dict[str, Any]:
    """Asked once, since Dask asks the scheduler for it each time."""
    client: Any = connection.client
    if connection not in _dashboards and client.status == "running":
        try:
            versions = in_time(client, lambda: client.scheduler.versions(packages=["bokeh"]))
            link, has_bokeh = str(client.dashboard_link or ""), bool(versions["packages"]["bokeh"])
        except (OSError, RuntimeError, AttributeError):
            # The scheduler has just been lost.
            return _NO_DASHBOARD
        except KeyError:
            # It serves no dashboard.
            link, has_bokeh = "", False
        _dashboards[connection] = {"dashboard": link, "has_bokeh": has_bokeh}
    return _dashboards.get(connection, _NO_DASHBOARD)


def _folder(path: Path, notebook_folder: str) -> str | None:
    """The page knows the notebook's folder only from the server's root, so this is relative."""
    return Path(os.path.relpath(path, notebook_folder)).as_posix() if path.is_dir() else None
