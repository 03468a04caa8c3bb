"""The status and run tables, as HTML and as plain text."""

import html
import time
from collections.abc import Sequence
from dataclasses import dataclass

from dask.utils import format_bytes, format_time

from nbcluster.client.cluster import Cluster
from nbcluster.client.cluster_file import is_served
from nbcluster.client.connection import Connection
from nbcluster.client.run import Run


@dataclass
class Table:
    caption: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()

    def __repr__(self) -> str:
        rows = [list(map(str, row)) for row in (self.header, *self.rows)] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([self.caption, *lines])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[object], tag: str) -> str:
            texts = (html.escape(str(cell)) for cell in cells)
            return (
                "<tr>"
                + "".join(f'<{tag} style="text-align:left">{t}</{tag}>' for t in texts)
                + "</tr>"
            )

        body = "".join(row(cells, "td") for cells in self.rows)
        table = f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        return f"<p>{html.escape(self.caption)}</p>{table if self.rows else ''}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def workers_table(cluster: Cluster) -> Table:
    return workers_of(cluster._connection)


def workers_of(connection: Connection) -> Table:
    workers = connection.workers()
    caption = f"Connected to {connection.address}: {counted(len(workers), 'worker')}."
    if not workers:
        served = is_served(connection.client)
        command = "nbcluster join FILE" if served else f"dask worker {connection.address}"
        caption += f" Start some with `{command}`."
    rows = [
        (w.address, w.host, w.threads, format_bytes(w.memory_bytes), w.gpus, w.run or "idle")
        for w in workers
    ]
    return Table(caption, ("worker", "host", "cores", "memory", "GPUs", "run"), rows)


def runs_table(caption: str, runs: Sequence[Run]) -> Table:
    rows = [
        (
            run.name,
            run.state,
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
