"""Sharing the scheduler's attention between ranks, so that a larger gang sends no more to it."""

import time
from collections.abc import Callable

# Reports that go at once after a quiet while.
BURST = 4
# Text, or a sign of a deadlock, is never held back for longer.
LONGEST_SECONDS = 30


class Pace:
    """A token bucket, which allows a report every `seconds` in the long run."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._clock = seconds, clock
        self._full_at = clock()

    def take(self) -> bool:
        now = self._clock()
        if self._full_at - now > (BURST - 1) * self._seconds:
            return False
        self._full_at = max(self._full_at, now) + self._seconds
        return True


def shared(seconds: float, ranks: int) -> Pace:
    """For the ranks after the first, which together may report as often as it does."""
    return Pace(min(seconds * (ranks - 1), LONGEST_SECONDS) if ranks > 2 else 0)
