"""Which waiting runs get the free workers. No I/O, and no clock of its own."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

# Past use counts half as much after this long.
HALF_LIFE_SECONDS = 10 * 60
# Whoever has waited this long without a start goes first, whatever their use.
OVERDUE_SECONDS = 30 * 60
FORGET_SECONDS = 20 * HALF_LIFE_SECONDS


@dataclass(frozen=True)
class Request:
    run: str
    user: str
    kernel: str
    fewest: int
    most: int
    # No number was asked for, so it takes this user's share of the cluster, up to `most`.
    takes_share: bool = False
    is_trial: bool = False


@dataclass
class _Account:
    """What a user, or one of a user's notebooks, has held lately and is waiting for."""

    updated: float
    held: int = 0
    # Workers held, averaged over the past up to `updated`.
    average: float = 0
    # Its runs in line, oldest first, each with its number of arrival.
    waiting: dict[str, int] = field(default_factory=dict)
    # Its latest start or, if later, when it joined the line.
    waits_since: float = 0
    notebooks: dict[str, "_Account"] = field(default_factory=dict)

    @property
    def is_active(self) -> bool:
        return bool(self.held or self.waiting)

    def average_at(self, now: float) -> float:
        kept: float = 0.5 ** (max(0, now - self.updated) / HALF_LIFE_SECONDS)
        return self.average * kept + self.held * (1 - kept)

    def hold(self, more: int, now: float) -> None:
        self.average, self.updated = self.average_at(now), now
        self.held += more


class FairQueue:
    """A run gets all its workers at once or waits.

    The user with the least recent use goes next, and among that user's notebooks the same rule
    holds. Nothing slips past the first in line, since nobody knows how long a run will take.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, Request] = {}
        self._admitted: dict[str, tuple[Request, int]] = {}
        self._users: dict[str, _Account] = {}
        # Workers stand idle for this run, so it stays first.
        self._gathering: Request | None = None
        self._total: int | None = None
        self._arrivals = 0
        self._forgot_at = float("-inf")

    def add(self, request: Request, now: float) -> None:
        """A run that is added again gives up the workers or the place that it had."""
        self.remove(request.run, now)
        self._forget_the_idle(now)
        user = self._users.setdefault(request.user, _Account(now))
        user.notebooks.setdefault(request.kernel, _Account(now))
        self._waiting[request.run] = request
        self._arrivals += 1
        for account in self._accounts(request):
            if not account.waiting:
                account.waits_since = now
            account.waiting[request.run] = self._arrivals

    def resize(self, run: str, workers: int, now: float) -> None:
        """An admitted run now holds this many workers."""
        if run in self._admitted:
            request, before = self._admitted[run]
            self._admitted[run] = request, workers
            for account in self._accounts(request):
                account.hold(workers - before, now)

    def remove(self, run: str, now: float) -> None:
        """The run has ended, whether or not it was admitted."""
        self.resize(run, 0, now)
        self._admitted.pop(run, None)
        if request := self._waiting.pop(run, None):
            for account in self._accounts(request):
                del account.waiting[run]
            if request is self._gathering:
                self._gathering = None

    def line(self, now: float) -> list[str]:
        """The waiting runs, next first. Those that are wider than the cluster come last."""
        too_wide = [run for run, request in self._waiting.items() if not self._fits(request)]
        return [request.run for request in self._order(now)] + too_wide

    def admit(self, free: int, total: int, now: float) -> list[tuple[str, int]]:
        """The runs to start now, each with its number of workers. They leave the line."""
        self._total = total
        if self._gathering and not self._fits(self._gathering):
            self._gathering = None
        if not free or not self._waiting:
            return []
        users = sum(user.is_active for user in self._users.values())
        starting: list[tuple[Request, int]] = []
        for request in self._order(now):
            size = self._size(request, free, total // users)
            if size > free:
                self._gathering = request
                break
            starting.append((request, size))
            if not (free := free - size):
                break
        for request, size in starting:
            self.remove(request.run, now)
            self._admitted[request.run] = request, size
            for account in self._accounts(request):
                account.hold(size, now)
                account.waits_since = now
        return [(request.run, size) for request, size in starting]

    def _size(self, request: Request, free: int, user_share: int) -> int:
        """How many workers it starts on. More than are free means that it waits."""
        if request.fewest == request.most:
            return request.fewest
        user, own = self._accounts(request)
        share = user_share // sum(notebook.is_active for notebook in user.notebooks.values())
        if not request.takes_share:
            others_wait = len(self._waiting) > len(own.waiting)
            size = min(share, free) if others_wait else free
        else:
            size = share if share <= free or self._share_is_coming(own) else free
        return max(request.fewest, min(request.most, size))

    def _share_is_coming(self, own: _Account) -> bool:
        """Whether waiting is worth it. A sweep gives its workers up one by one, and a notebook
        that is alone waits only for itself. Anyone else may keep theirs for hours."""
        if any(request.is_trial for request, _ in self._admitted.values()):
            return True
        notebooks = (each for user in self._users.values() for each in user.notebooks.values())
        return not any(notebook.is_active for notebook in notebooks if notebook is not own)

    def _order(self, now: float) -> Iterator[Request]:
        """Lazily, the order in which runs would start if none ended and none arrived."""
        first = self._gathering
        if first:
            yield first
        yield from (request for request in self._merge(self._users, now) if request is not first)

    def _merge(self, accounts: dict[str, _Account], now: float) -> Iterator[Request]:
        heap = []
        for account in accounts.values():
            if account.waiting:
                use = account.held + account.average_at(now)
                overdue = (
                    account.waits_since if now - account.waits_since > OVERDUE_SECONDS else now
                )
                arrival = next(iter(account.waiting.values()))
                heap.append((overdue, use, arrival, self._requests_of(account, now)))
        heapq.heapify(heap)
        while heap:
            _, use, arrival, requests = heapq.heappop(heap)
            if request := next(requests, None):
                yield request
                heapq.heappush(heap, (now, use + request.fewest, arrival, requests))

    def _requests_of(self, account: _Account, now: float) -> Iterator[Request]:
        if account.notebooks:
            return self._merge(account.notebooks, now)
        return filter(self._fits, map(self._waiting.__getitem__, account.waiting))

    def _fits(self, request: Request) -> bool:
        return self._total is None or request.fewest <= self._total

    def _accounts(self, request: Request) -> tuple[_Account, _Account]:
        user = self._users[request.user]
        return user, user.notebooks[request.kernel]

    def _forget_the_idle(self, now: float) -> None:
        if now - self._forgot_at < HALF_LIFE_SECONDS:
            return
        self._forgot_at = now
        # A run that has lost all its workers holds none, and may get more.
        live = {(request.user, request.kernel) for request, _ in self._admitted.values()}
        for name, user in list(self._users.items()):
            user.notebooks = {
                kernel: notebook
                for kernel, notebook in user.notebooks.items()
                if notebook.waiting
                or (name, kernel) in live
                or now - notebook.updated < FORGET_SECONDS
            }
            if not user.notebooks:
                del self._users[name]
