"""Ranks taking turns to make whole batches, for an input whose rows cannot be made apart."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.keras.seam import Batch, Reading

# What sending batches may cost, beyond what it saves, before each rank makes them all.
_PATIENCE_SECONDS = 1.0


class Turns:
    """`make` must give the same on any rank and at any time, so that who makes a batch changes
    nothing but the speed. All ranks must read alike, since each round ends in a collective."""

    def __init__(self, gang: Gang, make: Callable[[Any], Any], threads: int) -> None:
        self._gang, self._make, self._threads = gang, make, threads
        self._saved_seconds = 0.0
        # Why the turns have ended, if they have.
        self.obstacle: str | None = None

    def batches(
        self, items: Iterator[Any], batch_of: Callable[[Any], Batch], reading: Reading
    ) -> Iterator[Batch]:
        """Those of an epoch after its first."""
        if reading.share == "rows":
            return map(batch_of, self.exchanged(items))

        def unopened(get: Callable[[], Any]) -> Batch:
            # `predict` asks only for the whole, and only of those that are this rank's.
            return Batch(0, lambda *_: batch_of(get()).whole(), list)

        return map(unopened, self._own(items))

    def exchanged(self, items: Iterator[Any]) -> Iterator[Any]:
        """What is made of each item, on every rank."""
        rank, ranks = self._gang.rank, self._gang.ranks
        rounds: deque[tuple[list[Any], bool, list[Future[Any]]]] = deque()
        exchange = rest = None
        with self._pool() as pool:
            while True:
                while len(rounds) <= self._threads and (group := list(islice(items, ranks))):
                    is_shared = self.obstacle is None
                    own = group[rank : rank + 1] if is_shared else group
                    rounds.append((group, is_shared, [pool.submit(self._timed, i) for i in own]))
                if not rounds:
                    return
                group, is_shared, futures = rounds.popleft()
                if not is_shared:
                    yield from (future.result()[0] for future in futures)
                    continue
                has_made = futures and not futures[0].exception()
                made, making = futures[0].result() if has_made else (None, 0.0)
                began = time.perf_counter()
                table = self._gang.gather_objects((made, making, exchange, rest), "turns")
                ended = time.perf_counter()
                self._weigh(table)
                for item, (made, *_) in zip(group, table, strict=False):
                    # An error is for all ranks to raise, and only if the batch is reached.
                    yield self._make(item) if made is None else made
                exchange, rest = ended - began, time.perf_counter() - ended

    def _own(self, items: Iterator[Any]) -> Iterator[Callable[[], Any]]:
        gang, ahead = self._gang, deque[Callable[[], Any]]()
        with self._pool() as pool:
            for index, item in enumerate(items, 1):
                get = partial(self._make, item)
                ahead.append(pool.submit(get).result if index % gang.ranks == gang.rank else get)
                if len(ahead) > self._threads * gang.ranks:
                    yield ahead.popleft()
            yield from ahead

    @contextmanager
    def _pool(self) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(self._threads, "nbcluster-input", self._gang.enter_thread)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)

    def _timed(self, item: Any) -> tuple[Any, float]:
        began = time.perf_counter()
        return self._make(item), (time.perf_counter() - began) / self._threads

    def _weigh(self, table: list[Any]) -> None:
        """Every rank has the same table, and so comes to the same decision."""
        _, makings, exchanges, rests = zip(*table, strict=True)
        if exchanges[0] is None:
            return
        # The last rank to arrive has waited for none. Batches are made while the model trains.
        exchange, rest = min(exchanges), min(rests)
        self._saved_seconds += max(sum(makings), rest) - max(*makings, rest) - exchange
        if self._saved_seconds < -_PATIENCE_SECONDS:
            self.obstacle = "sending whole batches between ranks took longer than making them"
