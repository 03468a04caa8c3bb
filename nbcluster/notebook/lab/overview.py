"""The cluster and its runs, as the sidebar and the status bar show them."""

import os
from pathlib import Path
from typing import Any

from nbcluster.client.cluster import Cluster
from nbcluster.client.run.handle import Run
from nbcluster.client.submit.logdirs import LOG_ROOT
from nbcluster.notebook.panel.status import failure_line
from nbcluster.protocol.events import Progress

MOST_ENDED_RUNS = 10


def describe_cluster(cluster: Cluster, notebook_folder: str) -> dict[str, Any]:
    return {
        "address": cluster._connection.address,
        "dashboard": _dashboard(cluster),
        "logs": _folder(LOG_ROOT, notebook_folder),
    }


def listed_runs(cluster: Cluster) -> list[Run]:
    """Every live run, and the latest to end. Oldest first."""
    runs = cluster.runs()
    ended = sorted((run for run in runs if run._ended), key=lambda run: run._ended or 0)
    left_out = set(ended[:-MOST_ENDED_RUNS])
    return [run for run in runs if run not in left_out]


def describe_run(run: Run, notebook_folder: str) -> dict[str, Any]:
    # Under the run's lock, so that an ended run is never seen without its outcome.
    with run._changed:
        record = run._record
        return {
            "id": run._id,
            "name": run.name,
            "state": record.state,
            "progress": record.progress if record.progress != Progress() else None,
            "workers": run._workers,
            "queued": record.queued if record.state == "queued" else None,
            "is_trial": run._keep is not None,
            "seconds": run._ended and run._ended - run._started,
            "failure": failure_line(record),
            "logs": _folder(run.logdir, notebook_folder) if record.series else None,
        }


def _dashboard(cluster: Cluster) -> str:
    try:
        return str(cluster.client.dashboard_link or "")
    except (AttributeError, KeyError):
        # How Dask fails once its client has closed, and for a scheduler that serves no dashboard.
        return ""


def _folder(path: Path, notebook_folder: str) -> str | None:
    """The page knows the notebook's folder only from the server's root, so this is relative."""
    return Path(os.path.relpath(path, notebook_folder)).as_posix() if path.is_dir() else None
