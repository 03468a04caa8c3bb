"""When to check again that a step splits by sample. Only rank 0 asks."""

from collections.abc import Callable, Hashable

# Of the time in steps, at most.
SHARE = 0.01
# What a check is taken to cost until one has been timed: it runs a few steps, eagerly.
_STEPS_PER_CHECK, _LEAST_SECONDS = 3, 0.2


class Rechecks:
    def __init__(self) -> None:
        self.steps = 0
        # How many steps had been taken at the latest check.
        self.checked_step = 0
        self._credit = self._step_seconds = 0.0
        self._cost: float | None = None
        self._shapes: set[Hashable] = set()

    def note_step(self, seconds: float, steps: int = 1) -> None:
        self.steps += steps
        self._credit += SHARE * seconds
        self._step_seconds = seconds / steps

    def is_due(self, shape: Callable[[], Hashable]) -> bool:
        """Other batches leave enough in hand for the next new shape to be checked at once."""
        cost = self._cost or _LEAST_SECONDS + _STEPS_PER_CHECK * self._step_seconds
        return self._credit >= 2 * cost or (self._credit >= cost and shape() not in self._shapes)

    def note_check(self, shape: Hashable, seconds: float | None) -> None:
        """`seconds` is None where the model is known to split, so that nothing was run."""
        self._shapes.add(shape)
        self._cost = seconds or self._cost
        if self.steps and seconds:
            self._credit -= seconds
        self.checked_step = self.steps
