"""Several runs' curves, laid over each other."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from nbcluster.client.run.record import RunRecord, Series
from nbcluster.client.tables import Table
from nbcluster.notebook.panel import curves, saved
from nbcluster.notebook.panel.widget import PanelWidget

# As many as the palette tells apart.
MOST_RUNS = 8


class Comparison:
    """A chart for each series, and in it a line for each run that has that series."""

    def __init__(self, records: Sequence[RunRecord]) -> None:
        self._records = dict(zip(_labels(records), records, strict=True))
        colors = {label: position for position, label in enumerate(self._records)}
        self._charts, self._series = overlay(self._records, colors)

    def text(self) -> str:
        rows = [
            [chart.title, *(self._last_value(chart, label) for label in self._records)]
            for chart in self._charts[: curves.MAX_CHARTS]
        ]
        caption = f"Comparing {', '.join(self._records)}"
        return repr(Table(caption, ("last value", *self._records), rows))

    def output(self, *, interactive: bool) -> tuple[dict[str, str], dict[str, Any]]:
        """A picture, which the interactive charts cover for as long as the kernel lives."""
        panel_id = uuid.uuid4().hex
        if interactive:
            runs = [
                {"name": label, "state": record.state, "epochs": record.progress.completed_epochs}
                for label, record in self._records.items()
            ]
            self.widget = PanelWidget(
                panel_id=panel_id, runs=runs, curves=curves.snapshot(self._charts, self._series)
            )
            self.widget.on_msg(self._answer)
        return saved.static_output(panel_id, self.text(), self._charts, self._series)

    def _last_value(self, chart: curves.Chart, label: str) -> str:
        values = self._series[chart.keys[label]].values if label in chart.keys else None
        return f"{values[-1]:.4g}" if values else "-"

    def _answer(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        match message:
            case {"type": "detail", "title": str(title), "window": [low, high]}:
                self.widget.send(*curves.detail(self._charts, self._series, title, (low, high)))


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


def _labels(records: Sequence[RunRecord]) -> list[str]:
    """The runs' names, numbered where a name was used again."""
    labels: list[str] = []
    for record in records:
        label, number = record.name, 1
        while label in labels:
            number += 1
            label = f"{record.name} ({number})"
        labels.append(label)
    return labels
