"""The status and run tables, as HTML and as plain text."""

import html
import time
from collections.abc import Sequence
from dataclasses import dataclass

from dask.utils import format_bytes, format_time

from nbcluster.client.cluster import Cluster
from nbcluster.client.connection import Connection
from nbcluster.client.dialing import ServedClient
from nbcluster.client.run import Run
from nbcluster.notebook.sparklines import Sparkline
from nbcluster.protocol.summary import RunSummary


@dataclass
class Table:
    caption: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()

    def __repr__(self) -> str:
        rows = [list(map(_as_text, row)) for row in (self.header, *self.rows)] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self.caption, *lines])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[object], tag: str) -> str:
            texts = map(_as_html, cells)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{t}</{tag}>' for t in texts)
                + "</tr>"
            )

        body = "".join(row(cells, "td") for cells in self.rows)
        table = f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        return f"<p>{html.escape(self.caption)}</p>{table if self.rows else ''}"


def _as_text(cell: object) -> str:
    # Other users choose some of it, and a terminal would obey their control characters.
    return "".join(letter if letter.isprintable() else "?" for letter in str(cell))


def _as_html(cell: object) -> str:
    return cell.__html__() if isinstance(cell, Sparkline) else html.escape(str(cell))


def clock(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(int(seconds), 60)
    return (
        f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def workers_table(cluster: Cluster) -> Table:
    return workers_of(cluster._connection)


def workers_of(connection: Connection) -> Table:
    workers = connection.workers()
    caption = f"Connected to {connection.address}: {counted(len(workers), 'worker')}."
    if not workers:
        served = isinstance(connection.client, ServedClient)
        command = "nbcluster join FILE" if served else f"dask worker {connection.address}"
        caption += f" Start some with `{command}`."
    rows = [
        (w.address, w.host, w.threads, format_bytes(w.memory_bytes), w.gpus, w.run or "idle")
        for w in workers
    ]
    return Table(caption, ("worker", "host", "cores", "memory", "GPUs", "run"), rows)


def _state_of(run: Run) -> str:
    queued = run._record.queued
    if queued and run.state == "queued":
        return f"queued ({queued.place} of {queued.waiting})"
    return run.state


def earlier_runs_table(caption: str, runs: Sequence[RunSummary]) -> Table:
    rows = [
        (
            run.name,
            run.state,
            run.workers or "",
            run.progress.completed_epochs,
            clock(run.seconds_run),
        )
        for run in runs
    ]
    return Table(caption, ("run", "state", "workers", "epochs", "time"), rows)


def runs_table(caption: str, runs: Sequence[Run]) -> Table:
    rows = [
        (
            run.name,
            _state_of(run),
            run._workers,
            run.epoch,
            format_time((run._ended or time.time()) - run._started),
            run._seed,
            run.logdir if run.scalars else "",
        )
        for run in runs
    ]
    return Table(
        caption, ("run", "state", "workers", "epochs", "time", "seed", "event files"), rows
    )
