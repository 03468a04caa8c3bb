"""Several runs' curves, laid over each other."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nbcluster.client.run.record import RunRecord, Series
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.stored.handle import Recollection
from nbcluster.client.tables import Table
from nbcluster.notebook.panel import curves, saved
from nbcluster.notebook.panel.channel import channels
from nbcluster.notebook.panel.live import CURVES_SECONDS, Bundle, LivePanel
from nbcluster.notebook.shell import in_thread
from nbcluster.protocol.events import Scalars

# As many as the palette tells apart.
MOST_RUNS = 8


class Comparison(LivePanel):
    """A chart for each series, and in it a line for each run that has that series."""

    kind = "comparison"

    def __init__(self, runs: Sequence[RunTracker | Recollection]) -> None:
        # Records of its own, since the runs' go on changing in other threads.
        self._runs = dict(zip(_labels(runs), runs, strict=True))
        self._records = {label: RunRecord(run.name) for label, run in self._runs.items()}
        self._seen = dict.fromkeys(self._runs, 0)
        self._curves_changed = False
        self._catch_up()
        super().__init__("The comparison", threading.RLock())

    def follow(self) -> None:
        """Show it, and keep it up to date until its runs have ended."""
        self.update()
        self.show()
        if not self._closed:
            in_thread(self._keep_updating)

    def update(self) -> None:
        with self._lock:
            self._catch_up()
            if not self._live():
                self.close()
                return
            self._send_status()
            if self._curves_changed and time.monotonic() >= self._curves_due:
                self._curves_changed = False
                self._send_curves()

    def text(self) -> str:
        charts, series = self._charts()

        def last_value(chart: curves.Chart, label: str) -> str:
            values = series[chart.keys[label]].values if label in chart.keys else None
            return f"{values[-1]:.4g}" if values else "-"

        rows = [
            [chart.title, *(last_value(chart, label) for label in self._records)]
            for chart in charts[: curves.MAX_CHARTS]
        ]
        caption = f"Comparing {', '.join(self._records)}"
        if live := self._live():
            caption += f". At {time.strftime('%H:%M')}, still in progress: {', '.join(live)}"
        if bare := [label for label, record in self._records.items() if not record.series]:
            caption += f". No points so far: {', '.join(bare)}"
        return repr(Table(caption, ("last value", *self._records), rows))

    def picture(self) -> Bundle:
        return saved.static_output(self.channel.id, self.text(), *self._charts())

    _live_output = _final_output = picture

    def _keep_updating(self) -> None:
        while not self._closed and self.channel.id in channels:
            time.sleep(CURVES_SECONDS)
            self.update()

    def _catch_up(self) -> None:
        for label, run in self._runs.items():
            for event in run.events_from(self._seen[label]):
                self._seen[label] += 1
                self._records[label].apply(event)
                self._curves_changed |= isinstance(event, Scalars)

    def _live(self) -> list[str]:
        return [label for label, record in self._records.items() if not record.state.ended]

    def _status(self) -> dict[str, Any]:
        runs = [
            {"name": label, "state": record.shown_state, "epochs": record.progress.completed_epochs}
            for label, record in self._records.items()
        ]
        return {"runs": runs}

    def _charts(self) -> tuple[list[curves.Chart], Mapping[str, Series]]:
        return overlay(self._records, {label: at for at, label in enumerate(self._records)})

    def _answer(self, message: dict[str, Any]) -> None:
        """It has no controls."""


def overlay(
    records: Mapping[str, RunRecord], colors: dict[str, int]
) -> tuple[list[curves.Chart], dict[str, Series]]:
    """The charts, and their series, which are keyed "<label>/<the run's own key>"."""
    charts, series = [], {}
    for scalar in curves.group({key for record in records.values() for key in record.series}):
        for split, key in scalar.keys.items():
            title = f"{scalar.title} ({split})" if split else scalar.title
            chart = curves.Chart(title, scalar.axis, colors=colors)
            for label, record in records.items():
                if key in record.series:
                    chart.keys[label] = f"{label}/{key}"
                    series[chart.keys[label]] = record.series[key]
            charts.append(chart)
    return charts, series


def _labels(runs: Sequence[RunTracker | Recollection]) -> list[str]:
    """The runs' names, numbered where a name was used again."""
    labels: list[str] = []
    for run in runs:
        label, number = run.name, 1
        while label in labels:
            number += 1
            label = f"{run.name} ({number})"
        labels.append(label)
    return labels
