"""Changes that all ranks make by themselves: a stored run's again, and then a fork's own."""

from nbcluster.protocol.history import Change, Moment


class Script:
    def __init__(self, changes: list[Change]) -> None:
        self._changes = changes
        self.done = 0

    @property
    def left(self) -> list[Change]:
        return self._changes[self.done :]

    def due(self, now: Moment, *, has_epochs_left: bool, is_over: bool) -> Change | None:
        if self.done == len(self._changes):
            return None
        change = self._changes[self.done]
        then = change.moment
        if (now.epochs, now.steps) < (then.epochs, then.steps):
            return None
        if then.loops is None:
            goes_on = has_epochs_left or change.control.epochs is not None
            return change if goes_on and not is_over else None
        return change if (now.loops or 0) >= then.loops else None
