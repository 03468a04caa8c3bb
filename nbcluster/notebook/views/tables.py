"""The status and run tables."""

import time
from collections.abc import Mapping, Sequence

from dask.utils import format_bytes, format_time

from nbcluster.client.connect.connection import Connection
from nbcluster.client.connect.dialing import ServedClient
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.tables import Table, counted
from nbcluster.cluster.scheduler.plugin import WorkerStatus
from nbcluster.protocol.summary import RunSummary


def clock(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(int(seconds), 60)
    return (
        f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    )


def workers_table(connection: Connection, user: str | None = None) -> Table:
    workers = connection.workers()
    caption = f"Connected to {connection.address}: {counted(len(workers), 'worker')}."
    if not workers:
        served = isinstance(connection.client, ServedClient)
        command = "nbcluster join FILE" if served else f"dask worker {connection.address}"
        caption += f" Start some with `{command}`."
    rows = [
        (w.address, w.host, w.threads, format_bytes(w.memory_bytes), w.gpus, _work_of(w, user))
        for w in workers
    ]
    return Table(caption, ("worker", "host", "cores", "memory", "GPUs", "run"), rows)


def _work_of(worker: WorkerStatus, user: str | None) -> str:
    """Everybody has a run-1, so another user's is named with its owner."""
    if worker.run is None:
        return "idle"
    return worker.run if worker.user == user else f"{worker.user}/{worker.run}"


def _state_of(run: RunTracker) -> str:
    queued = run.record.queued
    if queued and run.state == "queued":
        return f"queued ({queued.place} of {queued.waiting})"
    return "at a prompt" if run.record.asked else run.record.shown_state


def earlier_runs_table(caption: str, runs: Sequence[RunSummary], label: Mapping[str, str]) -> Table:
    rows = [
        (
            label[run.id],
            run.state,
            run.workers or "",
            run.progress.completed_epochs,
            clock(run.seconds_run),
        )
        for run in runs
    ]
    return Table(caption, ("run", "state", "workers", "epochs", "time"), rows)


def runs_table(caption: str, runs: Sequence[RunTracker]) -> Table:
    rows = [
        (
            run.name,
            _state_of(run),
            run.workers,
            run.record.progress.completed_epochs,
            format_time((run.ended_at or time.time()) - run.started_at),
            run.seed,
            run.logdir if run.record.series else "",
        )
        for run in runs
    ]
    return Table(
        caption, ("run", "state", "workers", "epochs", "time", "seed", "event files"), rows
    )
