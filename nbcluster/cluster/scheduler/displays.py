"""Bounding the rich output held of a run, since a cell may redraw a plot for days."""

import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from nbcluster import settings
from nbcluster.protocol.events import Display
from nbcluster.protocol.message import encode

# Long enough for a notebook that follows the run to have shown it.
SHOWN_SECONDS = 30
_GONE = {"text/plain": "[This output is dropped: later ones filled nbcluster.output.keep-rich.]"}


class DisplayBudget:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._room = settings.size("output.keep-rich")
        # Each one's event number, size, time and stand-in.
        self._held: deque[tuple[int, int, float, Display]] = deque()

    def add(self, number: int, display: Display) -> dict[int, Display]:
        """Returns what to put in the place of the oldest, by event number."""
        size, now = len(encode(display)), self._clock()
        self._held.append((number, size, now, replace(display, data=_GONE, metadata={})))
        self._room -= size
        stand_ins: dict[int, Display] = {}
        while self._room < 0 and now - self._held[0][2] > SHOWN_SECONDS:
            oldest, size, _, stand_in = self._held.popleft()
            stand_ins[oldest] = stand_in
            self._room += size
        return stand_ins
