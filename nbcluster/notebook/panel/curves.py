"""Groups a run's series into charts, and thins them to what a screen can show."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nbcluster.client.run.record import Series

# A row for each point: step, value, the mean of its bucket, and how many points it stands for.
Points = NDArray[np.float64]
Axis = Literal["epoch", "batch", "step"]

MAX_CHARTS = 60
POINTS_PER_LINE = 900
POINTS_PER_MESSAGE = 8_000

_SPLIT_KEY = re.compile(r"(?P<folder>(?:.*/)?)(?P<split>train|validation|val|test)/(?P<tag>.+)")
_AXIS_ORDER = {"epoch": 0, "batch": 1, "step": 2}


@dataclass
class Chart:
    title: str
    axis: Axis
    # Series keys by the name of their line: "train", "validation", or "" for a lone line.
    keys: dict[str, str] = field(default_factory=dict)
    # Places in the palette by line, where a line must look the same in every chart.
    colors: dict[str, int] = field(default_factory=dict)
    # Where a run has forks: which run each line is of, and the lines that are dashed.
    runs: dict[str, str] = field(default_factory=dict)
    dashed: set[str] = field(default_factory=set)

    def color(self, line: str) -> int:
        return self.colors.get(line, list(self.keys).index(line))


def group(keys: Iterable[str]) -> list[Chart]:
    """One chart for each scalar, with its train and validation series together."""
    charts: dict[str, Chart] = {}
    for key in sorted(keys):
        title, split = key, ""
        if match := _SPLIT_KEY.fullmatch(key):
            title, split = match["folder"] + match["tag"], match["split"]
        chart = charts.setdefault(title, Chart(title, _axis(title) if split else "step"))
        chart.keys[split] = key
    return sorted(
        charts.values(),
        key=lambda chart: (_AXIS_ORDER[chart.axis], chart.title != f"{chart.axis}_loss"),
    )


def _axis(title: str) -> Axis:
    if title.startswith("epoch_"):
        return "epoch"
    return "batch" if title.startswith("batch_") else "step"


def thin(
    series: Series, axis: Axis, limit: int, window: tuple[float, float] | None = None
) -> Points:
    """At most `limit` real points that keep the ends, the spikes and the non-finite values."""
    # Epoch series count from 0, but people count epochs from 1.
    steps = np.array(series.steps, dtype=np.float64) + (axis == "epoch")
    values = np.array(series.values, dtype=np.float64)
    if np.any(steps[1:] < steps[:-1]):
        order = np.argsort(steps, kind="stable")
        steps, values = steps[order], values[order]
    if window:
        # One point beyond each edge lets the line run out of the frame.
        start = max(int(np.searchsorted(steps, window[0], "left")) - 1, 0)
        stop = int(np.searchsorted(steps, window[1], "right")) + 1
        steps, values = steps[start:stop], values[start:stop]
    if len(values) <= limit:
        return np.column_stack([steps, values, values, np.ones_like(values)])

    # A bucket keeps up to three points. Sizes are powers of two so that a growing curve is steady.
    size = 2 ** math.ceil(math.log2(len(values) / max((limit - 2) // 3, 1)))
    buckets = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    finite = np.isfinite(buckets)
    columns = [
        np.where(finite, buckets, np.inf).argmin(axis=1),
        np.where(finite, buckets, -np.inf).argmax(axis=1),
        finite.argmin(axis=1),
    ]
    starts = np.arange(len(buckets)) * size
    kept = np.unique(np.append(np.array(columns) + starts, [0, len(values) - 1]))

    finite.flat[len(values) :] = False
    with np.errstate(invalid="ignore", over="ignore"):
        means = buckets.sum(axis=1, where=finite) / finite.sum(axis=1)
    return np.column_stack(
        [steps[kept], values[kept], means[kept // size], np.diff(kept, prepend=-1)]
    )


def pack(
    charts: list[Chart], series: Mapping[str, Series], window: tuple[float, float] | None = None
) -> tuple[list[dict[str, Any]], bytes]:
    """An index of charts and lines, and all their points in one buffer, since JSON has no NaN."""
    line_count = sum(len(chart.keys) for chart in charts)
    limit = min(POINTS_PER_LINE, POINTS_PER_MESSAGE // max(line_count, 1))
    index, buffers = [], []
    for chart in charts:
        lines = []
        for name, key in chart.keys.items():
            points = thin(series[key], chart.axis, limit, window)
            sizes = {"length": len(points), "total": len(series[key].values)}
            looks = {"color": chart.color(name), "dashed": name in chart.dashed}
            lines.append({"name": name, "run": chart.runs.get(name), **looks, **sizes})
            buffers.append(points.astype("<f8").tobytes())
        index.append({"title": chart.title, "axis": chart.axis, "lines": lines})
    return index, b"".join(buffers)


def snapshot(charts: list[Chart], series: Mapping[str, Series]) -> dict[str, Any]:
    """All of a panel's charts, as the page gets them."""
    index, points = pack(charts[:MAX_CHARTS], series)
    return {"charts": index, "points": points, "left_out": len(charts) - len(index)}


def detail(
    charts: list[Chart], series: Mapping[str, Series], title: str, window: tuple[float, float]
) -> tuple[dict[str, Any], list[bytes]]:
    """The message and buffers that answer a zoom into one chart."""
    index, points = pack([chart for chart in charts if chart.title == title], series, window)
    return {"type": "detail", "window": window, "charts": index}, [points]
