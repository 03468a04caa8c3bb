"""A run's numbered events, of a size that does not grow with the run's length.

Old events are thinned or dropped, but never merged or renumbered. So a reader may be anywhere in
the log as that happens, and still gets no point twice.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from nbcluster.cluster.scheduler.displays import DisplayBudget
from nbcluster.protocol import events
from nbcluster.protocol.events import Display, Event, Scalars
from nbcluster.protocol.media import Media, Spread
from nbcluster.protocol.message import decode, encode

# The latest stay as they are: minutes of a run, so a notebook that follows it misses nothing.
RECENT_EVENTS = 5000
# A series with more older points than this is thinned to at most as many.
MOST_POINTS = 4000
_KEPT_OF_A_BUCKET = 4

Point = tuple[int, float, float]


@dataclass(slots=True)
class _Entry:
    number: int
    data: bytes
    has_points: bool
    # Of the older events that share a topic, only the last says anything.
    topic: Hashable


class EventLog:
    def __init__(self, displays: DisplayBudget | None = None) -> None:
        self._displays = displays or DisplayBudget()
        self._media: Spread[int] = Spread()
        self._entries: list[_Entry] = []
        self._updated: set[str | None] = set()
        self._compacts_at = 2 * RECENT_EVENTS
        # The next event's number, and the bytes held.
        self.end = self.size = 0
        # Events before this number may have lost points.
        self.thinned_until = 0

    def add(self, event: Event) -> None:
        entry = _Entry(self.end, encode(event), isinstance(event, Scalars), _topic(event))
        self._entries.append(entry)
        self.end, self.size = self.end + 1, self.size + len(entry.data)
        if isinstance(event, Display):
            self._add_display(entry.number, event)
        elif isinstance(event, Media):
            for number in self._media.add(event, entry.number):
                self.size -= len(self._entries.pop(self._index(number)).data)
        if len(self._entries) >= self._compacts_at:
            self._compact()

    def read(self, since: int, most: int, *, only_points: bool = False) -> tuple[int, list[bytes]]:
        """The number to go on from, and the events from number `since` on."""
        rest = (self._entries[at] for at in range(self._index(since), len(self._entries)))
        found = list(islice((e for e in rest if e.has_points or not only_points), most))
        cursor = found[-1].number + 1 if len(found) == most else self.end
        return cursor, [entry.data for entry in found]

    def _index(self, number: int) -> int:
        return bisect.bisect_left(self._entries, number, key=attrgetter("number"))

    def _add_display(self, number: int, display: Display) -> None:
        if display.update:
            self._updated.add(display.display_id)
        for older, stand_in in self._displays.add(number, display).items():
            entry, data = self._entries[self._index(older)], encode(stand_in)
            self.size += len(data) - len(entry.data)
            # Updates need the display whose place they take.
            place = stand_in.display_id if stand_in.display_id in self._updated else None
            entry.data, entry.topic = data, (Display, place, stand_in.update)

    def _compact(self) -> None:
        old, recent = self._entries[:-RECENT_EVENTS], self._entries[-RECENT_EVENTS:]
        if _thin([entry for entry in old if entry.has_points]):
            self.thinned_until = recent[0].number
        last = {entry.topic: entry for entry in old}
        self._entries = [e for e in old if e.data and (e.topic is None or last[e.topic] is e)]
        self._entries += recent
        self.size = sum(len(entry.data) for entry in self._entries)
        self._compacts_at = max(2 * RECENT_EVENTS, len(self._entries) * 3 // 2)


def _topic(event: Event) -> Hashable:
    match event:
        case events.Progress() | events.Checkpointed() | events.Queued() | events.ClearOutput():
            return type(event)
        case events.Asked() | events.Answered():
            return events.Asked
        case events.RankStatus(rank):
            return type(event), rank
    return None


def _thin(entries: Sequence[_Entry]) -> bool:
    """An event that is left with no point is left with no data. Returns whether any were lost."""
    decoded: list[Scalars] = [decode(entry.data, Scalars) for entry in entries]
    series: defaultdict[str, list[Point]] = defaultdict(list)
    for scalars in decoded:
        for key, points in scalars.points.items():
            series[key] += points
    kept = {
        key: set(map(id, _outline(points)))
        for key, points in series.items()
        if len(points) > MOST_POINTS
    }
    for entry, scalars in zip(entries, decoded, strict=True) if kept else ():
        left = {
            key: [point for point in points if key not in kept or id(point) in kept[key]]
            for key, points in scalars.points.items()
        }
        left = {key: points for key, points in left.items() if points}
        folders = {key: folder for key, folder in scalars.folders.items() if key in left}
        before = {key: count for key, count in scalars.before.items() if key in left}
        entry.data = encode(Scalars(left, folders, before)) if left else b""
    return bool(kept)


def _outline(points: Sequence[Point]) -> Iterator[Point]:
    """The first point, and of each span of steps its last, lowest, highest and first non-finite.

    A span is a power of two wide, so thinning again merges whole spans and loses no extreme.
    """
    steps = [step for step, _, _ in points]
    spans = MOST_POINTS // _KEPT_OF_A_BUCKET - 2
    shift = ((max(steps) - min(steps)) // spans).bit_length()
    buckets: defaultdict[int, list[Point]] = defaultdict(list)
    for point in points:
        buckets[point[0] >> shift].append(point)
    yield points[0]
    for bucket in buckets.values():
        yield bucket[-1]
        if finite := [point for point in bucket if math.isfinite(point[1])]:
            yield from (pick(finite, key=lambda point: point[1]) for pick in (min, max))
        yield from islice((point for point in bucket if not math.isfinite(point[1])), 1)
