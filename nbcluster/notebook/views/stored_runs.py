"""The table of stored runs."""

import time
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from nbcluster.client.stored.finding import Found
from nbcluster.client.stored.handle import Recollection
from nbcluster.client.tables import Table
from nbcluster.store import pruning
from nbcluster.store.reading import Stored
from nbcluster.store.record import Record

_MOST_SPANS = 6


def stored_runs_table(caption: str, runs: Sequence[Found]) -> Table:
    header = "run", "state", "epochs", "checkpoints", "last stored", "seed", "log folder"
    return Table(caption, header, [_row(run) for run in runs])


def _row(found: Found) -> tuple[object, ...]:
    run = Recollection(found)
    if isinstance(found, Stored):
        record, folder = found.record, Path(found.folder.place).parent
        cells = record.epoch, _checkpoints(record), _when(record.updated), record.seed
    else:
        # Counting its epochs would mean reading all of its event files.
        cells, folder = ("", "", _when(found.updated), ""), found.folder  # type: ignore[assignment]
    return run.name, run.state, *cells, folder.relative_to(Path.cwd())


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def _checkpoints(record: Record) -> str:
    """Such as "1-3, 8, best 2"."""
    epochs = sorted({entry.moment.epochs for entry in record.checkpoints if not entry.moment.steps})
    runs = groupby(enumerate(epochs), key=lambda pair: pair[1] - pair[0])
    groups = [[epoch for _, epoch in group] for _, group in runs]
    spans = [f"{each[0]}-{each[-1]}" if each[1:] else str(each[0]) for each in groups]
    if len(spans) > _MOST_SPANS:
        spans = [f"{len(epochs)} from {epochs[0]} to {epochs[-1]}"]
    best = pruning.best(record.checkpoints)
    return ", ".join([*spans, *([f"best {best.moment.epochs}"] if best else [])])
