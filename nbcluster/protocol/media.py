"""The images, histograms and text that a cell writes for TensorBoard, and how many are kept."""

from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from nbcluster.protocol.message import Message

Kind = Literal["image", "histogram", "text"]

# What a trainer, the scheduler or a kernel holds of one run.
MOST_BYTES = 64_000_000
MOST_STEPS = 200
MOST_SERIES = 1000

T = TypeVar("T")


class Media(Message, frozen=True):
    """One step of a series of images, histograms or text."""

    kind: Kind
    folder: str
    tag: str
    # Its place among all that the cell has written to the series, from 1. A step may come twice.
    number: int
    step: int
    wall_time: float
    # TensorBoard's `Summary.Value`, serialized.
    value: bytes

    @property
    def series(self) -> str:
        return series_of(self.kind, self.folder, self.tag)


def series_of(kind: Kind, folder: str, tag: str) -> str:
    """Apart from every scalar's key, since the points of both are counted together."""
    return f"{kind}\0{folder}\0{tag}"


@dataclass
class _Kept(Generic[T]):
    number: int
    size: int
    item: T


@dataclass
class _Series(Generic[T]):
    kept: list[_Kept[T]] = field(default_factory=list)
    # It keeps the first of each span of this many numbers. None keeps only the latest.
    span: int | None = 1
    size: int = 0

    def lasts(self, index: int) -> bool:
        if self.span is None or index == 0:
            return self.span is not None
        earlier, own = (self.kept[at].number - 1 for at in (index - 1, index))
        return own // self.span > earlier // self.span

    def widen(self) -> None:
        self.span = 2 * self.span if self.span and len(self.kept) > 2 else None


class Spread(Generic[T]):
    """Of each series, evenly spaced steps and the latest, in a size that does not grow.

    Spans are powers of two, so a spread of another spread's steps has the same ones.
    """

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self._most_bytes = most_bytes
        # The one that was last written to comes last.
        self._series: dict[str, _Series[T]] = {}
        self.size = 0
        self.has_lost_series = False

    def add(self, media: Media, item: T) -> list[T]:
        """Keep `item` for `media`. Returns the items that are no longer kept."""
        if not self.is_new(media):
            return [item]
        key, size = media.series, len(media.value)
        series = self._series[key] = self._series.pop(key, _Series())
        series.kept.append(_Kept(media.number, size, item))
        series.size, self.size = series.size + size, self.size + size
        dropped = self._thin(series, start=max(len(series.kept) - 2, 0))
        while len(series.kept) > MOST_STEPS:
            series.widen()
            dropped += self._thin(series)
        while len(self._series) > MOST_SERIES:
            dropped += self._drop_stalest()
        while self.size > self._most_bytes:
            if older := [each for each in self._series.values() if len(each.kept) > 1]:
                largest = max(older, key=lambda each: each.size - each.kept[-1].size)
                largest.widen()
                dropped += self._thin(largest)
            elif len(self._series) > 1:
                dropped += self._drop_stalest()
            else:
                break
        return dropped

    def is_new(self, media: Media) -> bool:
        found = self._series.get(media.series)
        return found is None or media.number > found.kept[-1].number

    def items(self, series: str) -> list[T]:
        found = self._series.get(series)
        return [kept.item for kept in found.kept] if found else []

    def __contains__(self, series: str) -> bool:
        return series in self._series

    def latest_lasts(self, series: str) -> bool:
        """Whether the series' latest will stay when another comes."""
        found = self._series[series]
        return found.lasts(len(found.kept) - 1)

    def _thin(self, series: _Series[T], start: int = 0) -> list[T]:
        gone = [at for at in range(start, len(series.kept) - 1) if not series.lasts(at)]
        dropped = [series.kept.pop(at) for at in reversed(gone)]
        freed = sum(kept.size for kept in dropped)
        series.size, self.size = series.size - freed, self.size - freed
        return [kept.item for kept in dropped]

    def _drop_stalest(self) -> list[T]:
        series = self._series.pop(next(iter(self._series)))
        self.size -= series.size
        self.has_lost_series = True
        return [kept.item for kept in series.kept]
