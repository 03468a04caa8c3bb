"""Which waiting runs get the free workers. No I/O, and no clock of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Request:
    run: str
    user: str
    kernel: str
    fewest: int
    most: int
    # No number was asked for, so it takes this user's share of the cluster, up to `most`.
    takes_share: bool = False


class FairQueue:
    """A run gets all its workers at once or waits."""

    def __init__(self) -> None:
        self._waiting: dict[str, Request] = {}

    def add(self, request: Request, now: float) -> None:
        self._waiting[request.run] = request

    def resize(self, run: str, workers: int, now: float) -> None:
        """An admitted run now holds this many workers."""

    def remove(self, run: str, now: float) -> None:
        """The run has ended, whether or not it was admitted."""
        self._waiting.pop(run, None)

    def line(self, now: float) -> list[str]:
        """The waiting runs, next first."""
        return list(self._waiting)

    def admit(self, free: int, total: int, now: float) -> list[tuple[str, int]]:
        """The runs to start now, each with its number of workers. They leave the line."""
        admitted = []
        for request in list(self._waiting.values()):
            if request.fewest > total:
                continue
            size = min(request.most, total if request.takes_share else max(free, request.fewest))
            if size > free:
                break
            free -= size
            admitted.append((self._waiting.pop(request.run).run, size))
        return admitted
