"""Draws the final curves as a PNG, which unlike SVG also shows in an untrusted notebook."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nbcluster.client.run.record import Series
from nbcluster.notebook.panel.contents import Histogram
from nbcluster.notebook.panel.curves import POINTS_PER_LINE, Chart, Points, thin
from nbcluster.protocol.events import Applied

MAX_CHARTS = 12

_COLUMNS, _WIDTH, _HEIGHT = 3, 300, 200
_LEFT, _RIGHT, _BOTTOM = 48, _WIDTH - 16, _HEIGHT - 26
_MARK_ROOM = 8
_DASH = 4
# Pillow's lines are jagged, so draw at four times the size and keep twice, for dense screens.
_SCALE, _SHRINK = 4, 2
_LINE_COLORS = (
    "#1f77d0",
    "#e8710a",
    "#12a37f",
    "#b455d6",
    "#e0458b",
    "#b59a00",
    "#12a5bd",
    "#7d8590",
)
_INK, _MUTED, _GRID, _ALARM = "#212529", "#667079", "#e9ecef", "#d1242f"


def draw(
    charts: list[Chart], series: Mapping[str, Series], marks: Sequence[Applied]
) -> tuple[bytes, int]:
    """The PNG, and the width at which to show it."""
    charts = charts[:MAX_CHARTS]
    width = _WIDTH * min(len(charts), _COLUMNS)
    height = _HEIGHT * math.ceil(len(charts) / _COLUMNS)
    density = _SCALE // _SHRINK
    sheet = Image.new("RGB", (width * density, height * density), "white")
    for position, chart in enumerate(charts):
        row, column = divmod(position, _COLUMNS)
        tile = _draw_chart(chart, series, marks).reduce(_SHRINK)
        sheet.paste(tile, (column * tile.width, row * tile.height))
    return _png(sheet), width


def draw_histogram(histogram: Histogram) -> bytes:
    canvas, shares = _Canvas(), histogram.shares
    x, y = _Scale(0, len(shares), 4, _WIDTH - 4), _Scale(0, max(shares), _BOTTOM, 4)
    for at, share in enumerate(shares):
        bar = [(x(at + 0.5), _BOTTOM), (x(at + 0.5), y(share))]
        canvas.line(bar if share else [], _LINE_COLORS[0], 0.88 * (x(1) - x(0)))
    canvas.line([(x.start, _BOTTOM), (x.end, _BOTTOM)], _MUTED)
    low, high = tick_labels([histogram.low, histogram.high])
    canvas.text(x.start, _BOTTOM + 11, low, _MUTED, "lm", size=12)
    canvas.text(x.end, _BOTTOM + 11, high, _MUTED, "rm", size=12)
    return _png(canvas.image.reduce(_SHRINK))


def _png(image: Image.Image) -> bytes:
    png = io.BytesIO()
    image.quantize(64, Image.Quantize.MAXCOVERAGE).save(png, "PNG")
    return png.getvalue()


class _Canvas:
    """Drawing in screen pixels."""

    def __init__(self) -> None:
        self.image = Image.new("RGB", (_WIDTH * _SCALE, _HEIGHT * _SCALE), "white")
        self._pen = ImageDraw.Draw(self.image)

    def line(self, points: list[tuple[float, float]], color: str, width: float = 1) -> None:
        scaled = [(x * _SCALE, y * _SCALE) for x, y in points]
        if len(scaled) == 1:
            (x, y), radius = scaled[0], 1.5 * width * _SCALE
            self._pen.ellipse((x - radius, y - radius, x + radius, y + radius), color)
        else:
            self._pen.line(scaled, color, round(width * _SCALE))

    def dashes(self, points: list[tuple[float, float]], color: str, width: float) -> None:
        lengths = [
            0,
            *itertools.accumulate(itertools.starmap(math.dist, itertools.pairwise(points))),
        ]
        for start in range(0, math.ceil(lengths[-1]), 2 * _DASH):
            ends = np.transpose(
                [np.interp([start, start + _DASH], lengths, c) for c in np.transpose(points)]
            )
            self.line([(x, y) for x, y in ends], color, width)

    def text(self, x: float, y: float, text: str, color: str, anchor: str, size: int = 10) -> None:
        text = " ".join(text.split())
        self._pen.text((x * _SCALE, y * _SCALE), text, color, _font(size), anchor)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size * _SCALE)


def _width(text: str, size: int = 10) -> float:
    return _font(size).getlength(text) / _SCALE


def tick_labels(ticks: Sequence[float]) -> list[str]:
    """With as many digits as it takes to give each tick's own value."""
    slack = (ticks[1] - ticks[0]) / 100 if len(ticks) > 1 else math.inf
    for digits in range(4, 17):
        labels = [f"{tick:.{digits}g}" for tick in ticks]
        if all(abs(float(text) - tick) <= slack for text, tick in zip(labels, ticks, strict=True)):
            break
    return labels


@dataclass
class _Scale:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def fit(cls, values: Points, start: float, end: float, margin: float) -> "_Scale":
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
        flat = high - low <= max(abs(high) * 1e-9, 1e-300)
        padding = max(abs(high) * 0.1, 1e-9) if flat else (high - low) * margin
        return cls(low - padding, high + padding, start, end)

    def __call__(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)

    def ticks(self, smallest: float = 0) -> list[float]:
        rough = (self.high - self.low) / 5
        power = 10.0 ** math.floor(math.log10(rough))
        gap = max(smallest, next(n * power for n in (1, 2, 5, 10) if n * power >= rough))
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def _draw_chart(
    chart: Chart, series: Mapping[str, Series], marks: Sequence[Applied]
) -> Image.Image:
    lines = {
        name: thin(series[key], chart.axis, POINTS_PER_LINE)[:, :2]
        for name, key in chart.keys.items()
    }
    for points in lines.values():
        # Nearer the largest float, the span of an axis would overflow.
        np.clip(points, -1e300, 1e300, out=points, where=np.isfinite(points))
    every = np.concatenate(list(lines.values()))

    canvas = _Canvas()
    canvas.text(10, 14, chart.title[:44], _INK, "lm", size=12)
    legend = [
        (f"{name[:36]} {values[-1]:.4g}", _color(chart, name))
        for name, key in chart.keys.items()
        if (values := series[key].values)
    ]
    if not np.isfinite(every[:, 1]).all():
        legend.append(("NaN or inf", _ALARM))
    top = _draw_legend(canvas, legend)

    # Nothing relates the steps of the cell's own scalars to epochs or batches.
    placed = [(getattr(mark, chart.axis), mark.label) for mark in marks if chart.axis != "step"]
    y = _Scale.fit(every[:, 1], _BOTTOM, top + _MARK_ROOM * bool(placed), margin=0.05)
    left = max([_LEFT, *(_width(label) + 12 for label in tick_labels(y.ticks()))])
    x = _Scale.fit(np.append(every[:, 0], [at for at, _ in placed]), left, _RIGHT, margin=0)
    _draw_axes(canvas, x, y)
    _draw_marks(canvas, placed, x, y.end)
    for name, points in lines.items():
        _draw_line(canvas, points, x, y, _color(chart, name), dashed=name in chart.dashed)
    return canvas.image


def _color(chart: Chart, line: str) -> str:
    return _LINE_COLORS[chart.color(line) % len(_LINE_COLORS)]


def _draw_legend(canvas: _Canvas, entries: list[tuple[str, str]]) -> int:
    """Returns the height at which the plot can begin."""
    x, y = 10.0, 31
    for label, color in entries:
        width = _width(label, size=11)
        if x + width > _WIDTH:
            x, y = 10.0, y + 13
        canvas.text(x, y, label, color, "lm", size=11)
        x += width + 12
    return y + 15


def _draw_axes(canvas: _Canvas, x: _Scale, y: _Scale) -> None:
    for tick, label in zip(y.ticks(), tick_labels(y.ticks()), strict=True):
        canvas.line([(x.start, y(tick)), (_RIGHT, y(tick))], _GRID)
        canvas.text(x.start - 6, y(tick), label, _MUTED, "rm")
    for tick in x.ticks(smallest=1):
        canvas.line([(x(tick), y.end), (x(tick), _BOTTOM)], _GRID)
        label = f"{tick / 1000:g}k" if x.high >= 10_000 and tick else f"{tick:g}"
        canvas.text(x(tick), _BOTTOM + 11, label, _MUTED, "mm")


def _draw_marks(canvas: _Canvas, marks: list[tuple[float, str]], x: _Scale, top: float) -> None:
    """Settings get the room for a label before pauses, and then the newest."""
    taken: list[tuple[float, float]] = []
    for step, label in sorted(marks, key=lambda mark: (mark[1] == "paused", -mark[0])):
        for dash in range(round(top), _BOTTOM, 6):
            canvas.line([(x(step), dash), (x(step), dash + 3)], _MUTED, 0.75)
        width = _width(label)
        left = max(2, min(x(step) - width / 2, _WIDTH - width - 4))
        if not any(left < end and left + width > start for start, end in taken):
            canvas.text(left, top - 7, label, _MUTED, "lm")
            taken.append((left - 6, left + width + 6))


def _draw_line(
    canvas: _Canvas, points: Points, x: _Scale, y: _Scale, color: str, *, dashed: bool
) -> None:
    stroke = canvas.dashes if dashed else canvas.line
    stretch: list[tuple[float, float]] = []
    for step, value in points.tolist():
        if math.isfinite(value):
            stretch.append((x(step), y(value)))
            continue
        stroke(stretch, color, 1.5)
        canvas.line([(x(step), y.end)], _ALARM, 1.5)
        stretch = []
    stroke(stretch, color, 1.5)
