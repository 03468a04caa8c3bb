"""The cluster and its runs, as the sidebar and the status bar show them."""

import os
from pathlib import Path
from typing import Any

from distributed import Client

from nbcluster.client.connect.connection import Connection
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.client.submit.logdirs import LOG_ROOT
from nbcluster.notebook.panel.status import failure_line
from nbcluster.protocol.events import Progress

MOST_ENDED_RUNS = 10


def describe_cluster(connection: Connection, notebook_folder: str) -> dict[str, Any]:
    return {
        "address": connection.address,
        "dashboard": _dashboard(connection.client),
        "logs": _folder(LOG_ROOT, notebook_folder),
    }


def listed_runs(session: Session) -> list[RunTracker]:
    """Every live run, and the latest to end. Oldest first."""
    runs = list(session.runs)
    ended = sorted((run for run in runs if run.ended_at), key=lambda run: run.ended_at or 0)
    left_out = set(ended[:-MOST_ENDED_RUNS])
    return [run for run in runs if run not in left_out]


def describe_run(run: RunTracker, notebook_folder: str) -> dict[str, Any]:
    # Under the run's lock, so that an ended run is never seen without its outcome.
    with run.changed:
        record = run.record
        return {
            "id": run.id,
            "name": run.name,
            "state": record.state,
            "progress": record.progress if record.progress != Progress() else None,
            "workers": run.workers,
            "queued": record.queued if record.state == "queued" else None,
            "is_trial": run.is_trial,
            "seconds": run.ended_at and run.ended_at - run.started_at,
            "failure": failure_line(record),
            "logs": _folder(run.logdir, notebook_folder) if record.series else None,
        }


def _dashboard(client: Client) -> str:
    try:
        return str(client.dashboard_link or "")
    except (AttributeError, KeyError):
        # How Dask fails once its client has closed, and for a scheduler that serves no dashboard.
        return ""


def _folder(path: Path, notebook_folder: str) -> str | None:
    """The page knows the notebook's folder only from the server's root, so this is relative."""
    return Path(os.path.relpath(path, notebook_folder)).as_posix() if path.is_dir() else None
