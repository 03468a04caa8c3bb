"""When the next checkpoint is due. Only rank 0 asks."""

import math
import threading
import time

from nbcluster.protocol.spec import Limits

# Sending a checkpoint overlaps with training, but shares its cores and its network.
_SENDING_WEIGHT = 0.5


class CheckpointPolicy:
    def __init__(self, limits: Limits) -> None:
        self._interval, self._share = limits.checkpoint_seconds, limits.checkpoint_share
        self._began = self._ended = time.monotonic()
        self._affordable = -math.inf
        # What loops have spent on beginning, since the last checkpoint.
        self._surveyed = 0.0
        self._stored = threading.Event()

    def is_due(self, *, at_epoch_end: bool) -> bool:
        now = time.monotonic()
        # Up to a point: many short loops must not put it off for ever.
        delay = min(self._surveyed / self._share, self._interval) if 0 < self._share < 1 else 0
        is_affordable = now >= self._affordable + delay
        return is_affordable and (at_epoch_end or now - self._ended >= self._interval)

    def note_surveyed(self, seconds: float) -> None:
        self._surveyed += seconds

    def note_written(self, began: float) -> None:
        self._began, self._ended, self._affordable = began, time.monotonic(), math.inf
        self._surveyed = 0
        self._stored.clear()

    def note_stored(self) -> None:
        """Or given up. Either way, the scheduler says so."""
        cost = self._ended - self._began + _SENDING_WEIGHT * (time.monotonic() - self._ended)
        self._affordable = self._began + (cost / self._share if self._share else math.inf)
        self._stored.set()

    def keep_up(self) -> None:
        """If no chance may be passed over, training has to wait for the network."""
        if self._share >= 1:
            self._stored.wait()
