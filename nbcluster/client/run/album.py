"""The images, histograms and text that a kernel holds of a run, for its panel."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain

from nbcluster.protocol.media import MOST_BYTES, Media, Spread

# Of all ended runs together. Beyond it, those of the oldest are only in their event files.
MOST_ENDED_BYTES = 4 * MOST_BYTES

_ended: deque[weakref.ref["Album"]] = deque()
_ending = threading.Lock()


class Album:
    """The run's thread adds, and others read."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._spread: Spread[Media] = Spread()
        # In the order of their first steps.
        self._series: dict[str, None] = {}
        # It goes up with each change.
        self.version = 0
        self._is_released = False

    @property
    def has_lost_series(self) -> bool:
        return self._is_released or self._spread.has_lost_series

    @property
    def size(self) -> int:
        return self._spread.size

    def __len__(self) -> int:
        return len(self._series)

    def add(self, media: Media) -> None:
        with self._lock:
            self._series.setdefault(media.series)
            for dropped in self._spread.add(media, media):
                if dropped.series not in self._spread:
                    self._series.pop(dropped.series, None)
            self.version += 1

    def begin_with(self, earlier: Iterable[Media]) -> None:
        """For a fork or a resumed run: the steps before its own, which may have begun to come."""
        with self._lock:
            own, self._spread, self._series = self.series(), Spread(), {}
            for media in chain(earlier, *own):
                self.add(media)

    def up_to(self, counts: Mapping[str, int]) -> list[Media]:
        return [m for steps in self.series() for m in steps if m.number <= counts.get(m.series, 0)]

    def series(self) -> list[list[Media]]:
        """The steps that are kept of each, oldest first."""
        with self._lock:
            return [self._spread.items(key) for key in self._series]

    def steps(self, series: str) -> list[Media]:
        with self._lock:
            return self._spread.items(series)

    def close(self) -> None:
        """Its run has ended."""
        if not self.size:
            return
        with _ending:
            _ended.append(weakref.ref(self))
            while len(_ended) > 1 and _ended_bytes() > MOST_ENDED_BYTES:
                if (oldest := _ended.popleft()()) is not None:
                    oldest.release()

    def release(self) -> None:
        with self._lock:
            self._spread, self._series, self._is_released = Spread(), {}, True
            self.version += 1


def _ended_bytes() -> int:
    return sum(album.size for held in _ended if (album := held()) is not None)
