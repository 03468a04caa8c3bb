"""A stored run's curves, output and controls: a list that only grows, in pages."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from nbcluster.protocol.events import Applied, Display, Event, Output, Scalars
from nbcluster.protocol.history import Change, Counts
from nbcluster.protocol.message import Message, decode, encode

# The last page is written anew until it has this size.
PAGE_BYTES = 2**18


class Rewound(Message, frozen=True):
    """The run went on from a checkpoint, so what it had done after that is void."""

    counts: Counts


Line = Scalars | Output | Display | Applied
_Item = Line | Rewound


def line_of(event: Event) -> Line | None:
    if isinstance(event, Display) and not event.update:
        return Display({"text/plain": str(event.data.get("text/plain", ""))}, {})
    return event if isinstance(event, Scalars | Output | Applied) else None


class Pages:
    """What has yet to be written, and the last page that has been if there is room in it."""

    def __init__(self) -> None:
        self._pages: list[list[msgspec.Raw]] = []
        self._filled = PAGE_BYTES
        self.has_news = False

    def add(self, item: _Item) -> None:
        if self._filled >= PAGE_BYTES:
            self._pages.append([])
            self._filled = 0
        self._pages[-1].append(msgspec.Raw(data := encode(item)))
        self._filled, self.has_news = self._filled + len(data), True

    def encoded(self) -> list[bytes]:
        return [encode(page) for page in self._pages]

    def note_written(self) -> bool:
        """Returns whether the last page stays open."""
        is_open = self._filled < PAGE_BYTES
        self._pages, self.has_news = self._pages[-1:] if is_open else [], False
        return is_open


def lines_in(pages: Iterable[bytes]) -> list[Line]:
    lines: list[Line] = []
    for item in (item for page in pages for item in decode(page, list[_Item])):
        if isinstance(item, Rewound):
            lines = up_to(lines, item.counts)
        else:
            lines.append(item)
    return lines


def up_to(lines: Iterable[Line], counts: Counts) -> list[Line]:
    """As they were at a checkpoint. What has been printed stays, since it says what happened."""
    kept: list[Line] = []
    for line in lines:
        if isinstance(line, Scalars):
            room = {k: counts.points.get(k, 0) - line.before.get(k, 0) for k in line.points}
            points = {key: line.points[key][:most] for key, most in room.items() if most > 0}
            kept += [replace(line, points=points)] if points else []
        elif not isinstance(line, Applied) or _is_within(line, counts):
            kept.append(line)
    return kept


def shared_history(lines: Iterable[Line], counts: Counts) -> list[Line]:
    """What a run that goes on from a checkpoint begins with: curves and marks, but no output."""
    return up_to((line for line in lines if isinstance(line, Scalars | Applied)), counts)


def _is_within(mark: Applied, counts: Counts) -> bool:
    if mark.change:
        return mark.change.number < counts.changes
    return (mark.epoch, mark.batch) <= counts.position


def changes_in(lines: Iterable[Line]) -> list[Change]:
    """One that was lost with a rank was made again, under the same number."""
    made = (line.change for line in lines if isinstance(line, Applied) and line.change)
    return list({change.number: change for change in made}.values())


def curves_and_marks(lines: Iterable[Line]) -> list[Event]:
    """With all points in one event."""
    scalars, marks = Scalars({}, {}), []
    for line in lines:
        if isinstance(line, Scalars):
            scalars.folders.update(line.folders)
            for key, points in line.points.items():
                scalars.points.setdefault(key, []).extend(points)
        elif isinstance(line, Applied):
            marks.append(line)
    return [scalars, *marks] if scalars.points else [*marks]
