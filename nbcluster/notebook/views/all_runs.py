"""Everyone's runs in one table: `%cluster status --all` and `nbcluster status`."""

import html
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbcluster.client.connect.connection import Connection
from nbcluster.client.run.all_runs import labels
from nbcluster.client.tables import Table, counted
from nbcluster.notebook.views.sparklines import Sparkline
from nbcluster.notebook.views.tables import clock
from nbcluster.protocol.summary import RunSummary

# Every run that holds workers is always shown.
MOST_WAITING = 40
MOST_ENDED = 30
# A view that opens on long runs catches up over several refreshes.
MOST_FETCHES = 10

_HEADER = ("run", "state", "workers", "epoch", "waited", "ran", "loss", "val_loss", "curve", "")


@dataclass
class _StopButton:
    """The JupyterLab extension draws it. Elsewhere it is nothing."""

    run: str
    label: str
    is_sweep: bool = False

    def __str__(self) -> str:
        return ""

    def __html__(self) -> str:
        names = f'data-run="{html.escape(self.run)}" data-label="{html.escape(self.label)}"'
        return f"<nbcluster-stop {names}{' data-sweep' * self.is_sweep}></nbcluster-stop>"


class AllRuns:
    """A refresh fetches only the points that are new, and none of the runs' output."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._curves: dict[str, Sparkline] = {}
        self._cursors: dict[str, int] = {}

    def table(self) -> Table:
        workers, runs = self._connection.workers(), self._connection.summaries()
        ended = [run for run in runs if run.state.ended]
        ended.sort(key=lambda run: run.seconds_since_end or 0)
        live = [run for run in runs if not run.state.ended]
        waiting = sorted((run for run in live if run.place), key=lambda run: run.place or 0)
        started = [run for run in live if not run.place]
        shown = [*started, *waiting[:MOST_WAITING], *ended[:MOST_ENDED]]
        self._follow([run for run in shown if not run.place])

        busy = sum(worker.run is not None for worker in workers)
        caption = (
            f"{busy} of {counted(len(workers), 'worker')} busy. "
            f"{counted(len(started), 'run')} in progress, {len(waiting)} in line, "
            f"{len(ended)} ended."
        )
        if left_out := len(runs) - len(shown):
            caption += f" {left_out} not shown."
        return Table(caption, _HEADER, list(self._rows(shown, runs)))

    def _rows(
        self, shown: Sequence[RunSummary], runs: Sequence[RunSummary]
    ) -> Iterator[Sequence[object]]:
        """A sweep has a row of its own, and its trials follow it."""
        label = labels(runs)
        groups: dict[str, list[RunSummary]] = {}
        for run in shown:
            groups.setdefault(run.sweep or run.id, []).append(run)
        for key, group in groups.items():
            if group[0].sweep:
                yield _sweep_row([run for run in runs if run.sweep == key])
            yield from (self._row(label[run.id], run) for run in group)

    def _follow(self, runs: Sequence[RunSummary]) -> None:
        self._curves = {run.id: self._curves.get(run.id) or Sparkline() for run in runs}
        self._cursors = {run.id: self._cursors.get(run.id, 0) for run in runs}
        behind = dict(self._cursors)
        for _ in range(MOST_FETCHES):
            if not behind:
                break
            fetched = self._connection.curves(behind)
            behind = {run: cursor for run, (cursor, added) in fetched.items() if added}
            self._cursors |= behind
            for run, (_, added) in fetched.items():
                for scalars in added:
                    self._curves[run].add(scalars)

    def _row(self, label: str, run: RunSummary) -> Sequence[object]:
        curve, progress = self._curves.get(run.id) or Sparkline(), run.progress
        return (
            label,
            f"queued ({run.place})" if run.place else run.state,
            run.workers or "",
            f"{progress.epoch}/{progress.epochs}" if progress.epochs else progress.epoch or "",
            clock(run.seconds_waited),
            clock(run.seconds_run),
            *curve.latest(),
            curve,
            "" if run.state.ended else _StopButton(run.id, label),
        )


def _sweep_row(trials: Sequence[RunSummary]) -> Sequence[object]:
    """Of the trials that it has begun. Only its kernel knows of the others."""
    last, live = trials[-1], [run for run in trials if not run.state.ended]
    label = f"{last.user}/{last.name.rpartition('.')[0]}"
    states = Counter("ended" if run.state.ended else str(run.state) for run in trials)
    tally = ", ".join(f"{count} {state}" for state, count in sorted(states.items(), reverse=True))
    workers = sum(run.workers for run in live if not run.place)
    stop = _StopButton(last.id, label, is_sweep=True) if live else ""
    return label, f"sweep: {tally}", workers or "", *[""] * (len(_HEADER) - 4), stop
