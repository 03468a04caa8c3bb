"""A run's loss, small enough for a table's row."""

import math
from dataclasses import dataclass, field

from nbcluster.protocol.events import Scalars

MOST_POINTS = 64
MOST_SERIES = 8

_WIDTH, _HEIGHT, _MARGIN = 180, 34, 2
_BARS, _TEXT_WIDTH = "▁▂▃▄▅▆▇█", 12
_TRAIN_COLOR, _VALIDATION_COLOR = "#1f77d0", "#e8710a"
_EPOCH, _BATCH, _VALIDATION = "train/epoch_loss", "train/batch_loss", "validation/epoch_loss"

# The wall time, which epoch and batch series have in common, and the value.
Point = tuple[float, float]


@dataclass
class _Line:
    """Evenly spaced points of a series of any length, and always its last."""

    kept: list[Point] = field(default_factory=list)
    last: Point = (0, math.nan)
    count: int = 0
    stride: int = 1

    def add(self, point: Point) -> None:
        if self.count % self.stride == 0:
            self.kept.append(point)
        if len(self.kept) > MOST_POINTS:
            self.kept, self.stride = self.kept[::2], self.stride * 2
        self.last = point
        self.count += 1

    @property
    def points(self) -> list[Point]:
        every = self.kept if self.kept[-1:] == [self.last] else [*self.kept, self.last]
        return [point for point in every if math.isfinite(point[1])]


class Sparkline:
    """Keras's training and validation loss, or else the likeliest of the cell's own scalars."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    def add(self, scalars: Scalars) -> None:
        for key, points in scalars.points.items():
            has_room = len(self._lines) < MOST_SERIES and ("loss" in key or not self._lines)
            if key in (_EPOCH, _BATCH, _VALIDATION) or key in self._lines or has_room:
                for _, value, wall_time in points:
                    self._lines.setdefault(key, _Line()).add((wall_time, value))

    def latest(self) -> tuple[str, str]:
        """The loss and the validation loss, as text."""
        key, validation = self._main_key(), self._lines.get(_VALIDATION)
        loss = f"{self._lines[key].last[1]:.4g}" if key else ""
        if key and "loss" not in key:
            loss += f" ({key[:20]})"
        return loss, f"{validation.last[1]:.4g}" if validation else ""

    def __str__(self) -> str:
        key = self._main_key()
        values = [value for _, value in self._lines[key].points] if key else []
        if len(values) > _TEXT_WIDTH:
            gap = (len(values) - 1) / (_TEXT_WIDTH - 1)
            values = [values[round(index * gap)] for index in range(_TEXT_WIDTH)]
        return "".join(_BARS[round(share * (len(_BARS) - 1))] for share in _shares(values, values))

    def __html__(self) -> str:
        colors = {self._main_key(): _TRAIN_COLOR, _VALIDATION: _VALIDATION_COLOR}
        lines = {
            color: line.points for key, color in colors.items() if (line := self._lines.get(key))
        }
        every = [point for points in lines.values() for point in points]
        if not every:
            return ""
        paths = "".join(_path(points, every, color) for color, points in lines.items() if points)
        return (
            f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img" aria-label="loss over time" '
            f'style="display:block;max-width:none" fill="none" stroke-width="1.5" '
            f'stroke-linecap="round" stroke-linejoin="round">{paths}</svg>'
        )

    def _main_key(self) -> str:
        if _EPOCH in self._lines and self._lines[_EPOCH].count > 2:
            return _EPOCH
        likeliest = [_BATCH, _EPOCH, *(key for key in self._lines if "loss" in key), *self._lines]
        return next((key for key in likeliest if key in self._lines), "")


def _path(points: list[Point], every: list[Point], color: str) -> str:
    across, up = (
        _shares([point[axis] for point in points], [point[axis] for point in every])
        for axis in (0, 1)
    )
    width, height = _WIDTH - 2 * _MARGIN, _HEIGHT - 2 * _MARGIN
    places = " ".join(
        f"{_MARGIN + x * width:.0f},{_MARGIN + (1 - y) * height:.1f}"
        for x, y in zip(across, up, strict=True)
    )
    # The last stroke has no length, and makes a lone point a dot.
    return f'<path stroke="{color}" d="M{places}h0"/>'


def _shares(values: list[float], among: list[float]) -> list[float]:
    """From 0 to 1. Halved, so that the span between the largest floats does not overflow."""
    low, high = min(among, default=0) / 2, max(among, default=0) / 2
    return [(value / 2 - low) / (high - low) if high > low else 0.5 for value in values]
