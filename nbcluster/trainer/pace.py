"""When the next checkpoint is due. Only rank 0 asks."""

import math
import time

from nbcluster.protocol.spec import Limits

# Sending a checkpoint overlaps with training, but shares its cores and its network.
_SENDING_WEIGHT = 0.5
# A checkpoint that has not been stored after this many intervals is given up.
_PATIENCE = 10


class Pace:
    def __init__(self, limits: Limits) -> None:
        self._interval, self._share = limits.checkpoint_seconds, limits.checkpoint_share
        self._began = self._ended = time.monotonic()
        self._affordable = -math.inf

    def is_due(self, *, at_epoch_end: bool) -> bool:
        now = time.monotonic()
        return now >= self._affordable and (at_epoch_end or now - self._ended >= self._interval)

    def note_saving(self, began: float) -> None:
        self._began, self._ended = began, time.monotonic()
        if self._share < 1:
            self._affordable = self._ended + _PATIENCE * max(self._interval, self._ended - began)

    def note_stored(self) -> None:
        cost = self._ended - self._began + _SENDING_WEIGHT * (time.monotonic() - self._ended)
        if self._share < 1:
            self._affordable = self._began + (cost / self._share if self._share else math.inf)
