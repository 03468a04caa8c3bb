"""Workers that have joined Dask, but not or not yet enlisted for runs."""

import asyncio
import logging
import time
from dataclasses import dataclass, field

# From joining Dask to enlisting, which a worker without nbcluster never does: how long a list of
# the workers waits for it, and how long a launch does.
REGISTRATION_SECONDS = 5
GIVE_UP_SECONDS = 60


@dataclass
class _Registration:
    began: float = field(default_factory=time.monotonic)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str | None = None


class Registrations:
    def __init__(self) -> None:
        self._workers: dict[str, _Registration] = {}

    def expect(self, worker: str) -> None:
        registration = self._workers.setdefault(worker, _Registration())
        asyncio.get_running_loop().call_later(REGISTRATION_SECONDS, registration.settled.set)

    def refuse(self, worker: str, reasons: str) -> None:
        registration = self._workers.setdefault(worker, _Registration())
        registration.refusal = f"The worker {worker} does not fit this cluster. {reasons}"
        registration.settled.set()
        logging.getLogger(__name__).warning(registration.refusal)

    def forget(self, worker: str) -> None:
        if registration := self._workers.pop(worker, None):
            registration.settled.set()

    async def settled(self) -> None:
        for registration in list(self._workers.values()):
            await registration.settled.wait()

    def refusals(self) -> list[str]:
        """Why each worker that is not worth waiting for will get no runs."""
        return [
            registration.refusal
            or f"The worker {worker} joined Dask, but nbcluster did not start on it within "
            f"{GIVE_UP_SECONDS} s. Its log says why; check that it has nbcluster installed."
            for worker, registration in self._workers.items()
            if registration.refusal or time.monotonic() - registration.began > GIVE_UP_SECONDS
        ]
