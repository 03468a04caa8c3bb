"""`--balance`: each rank's share of a batch follows its measured speed."""

import numpy as np

from nbcluster.trainer.core.gang import Gang

# Steps between two comparisons. The first come sooner, and each costs one small collective.
_FIRST_WINDOW, _LONGEST_WINDOW = 4, 64
# A new batch shape may have to be compiled, so a smaller gain is left alone.
_WORTHWHILE = 0.04
# Of an even share. With fewer rows, a rank's time says nothing of what it could do with more.
_SMALLEST = 1 / 8


class Balancer:
    """All ranks compare their speeds at the same steps, and so come to the same shares."""

    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._fractions = np.full(gang.ranks, 1 / gang.ranks)
        self._window, self._steps = _FIRST_WINDOW, 0
        self._rows, self._seconds = 0, 0.0

    def bounds(self, total: int) -> list[int]:
        """Where each replica's rows start, and the last one's end."""
        devices = len(self._gang.devices)
        return bounds(np.repeat(self._fractions / devices, devices), total)

    def note_step(self, rows: int, seconds: float | None) -> bool:
        """`seconds` is without the wait for other ranks. Returns whether the shares changed."""
        self._steps += 1
        if seconds is not None:
            self._rows, self._seconds = self._rows + rows, self._seconds + seconds
        if self._steps < self._window:
            return False
        table = self._gang.table([self._rows, self._seconds], "balance")
        self._window = min(2 * self._window, _LONGEST_WINDOW)
        self._steps, self._rows, self._seconds = 0, 0, 0.0
        before = self._fractions
        if (table > 0).all():
            self._fractions = rebalanced(before, table[:, 0] / table[:, 1])
        return self._fractions is not before


def rebalanced(fractions: np.ndarray, speeds: np.ndarray) -> np.ndarray:
    """A step also has costs that do not shrink with its rows. Those make a rank with a small share
    seem slower, so repeating this leads to equal times, and not only to equal rates."""
    wanted = np.maximum(speeds / speeds.sum(), _SMALLEST / len(speeds))
    wanted /= wanted.sum()
    gain = 1 - (wanted / speeds).max() / (fractions / speeds).max()
    return wanted if gain > _WORTHWHILE else fractions


def bounds(fractions: np.ndarray, total: int) -> list[int]:
    """Each gets at least one row, so `total` may not be below their number."""
    spare = np.round(np.cumsum(fractions) * (total - len(fractions))).astype(int)
    return [0, *(spare + np.arange(1, len(fractions) + 1)).tolist()]
