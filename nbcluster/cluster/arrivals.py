"""Workers that have joined Dask, but not or not yet enlisted for runs."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

# From joining Dask to enlisting, which a worker without nbcluster never does: how long a list of
# the workers waits for it, and how long a launch does.
ARRIVAL_SECONDS = 5
GIVE_UP_SECONDS = 60


@dataclass
class _Arrival:
    began: float = field(default_factory=time.monotonic)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str | None = None


class Arrivals:
    def __init__(self) -> None:
        self._workers: dict[str, _Arrival] = {}

    def expect(self, worker: str) -> None:
        arrival = self._workers.setdefault(worker, _Arrival())
        asyncio.get_running_loop().call_later(ARRIVAL_SECONDS, arrival.settled.set)

    def refuse(self, worker: str, reasons: str) -> None:
        arrival = self._workers.setdefault(worker, _Arrival())
        arrival.refusal = f"The worker {worker} does not fit this cluster. {reasons}"
        arrival.settled.set()
        logging.getLogger("distributed.scheduler").warning(arrival.refusal)

    def forget(self, worker: str) -> None:
        if arrival := self._workers.pop(worker, None):
            arrival.settled.set()

    async def settled(self) -> None:
        for arrival in list(self._workers.values()):
            await arrival.settled.wait()

    def refusals(self) -> list[str]:
        """Why each worker that is not worth waiting for will get no runs."""
        return [
            arrival.refusal
            or f"The worker {worker} joined Dask, but nbcluster did not start on it within "
            f"{GIVE_UP_SECONDS} s. Its log says why; check that it has nbcluster installed."
            for worker, arrival in self._workers.items()
            if arrival.refusal or time.monotonic() - arrival.began > GIVE_UP_SECONDS
        ]
