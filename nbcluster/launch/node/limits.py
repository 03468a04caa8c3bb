"""The scheduler plugin that ends a launch, so that a dead kernel cannot leave it running.

Dask's own `idle-timeout` looks only at tasks. Runs use none, so it would fire during training.
"""

import asyncio
import logging
import time
from typing import Any

from distributed import Scheduler, SchedulerPlugin, metrics
from tornado.ioloop import PeriodicCallback

from nbcluster.protocol.events import State
from nbcluster.protocol.message import decode
from nbcluster.protocol.summary import RunSummary

WARNING_SECONDS = 600
# For the notebook to connect, however short the idle limit.
REGISTRATION_SECONDS = 60
# A tunnel may keep a connection open when its notebook is gone. Heartbeats come every 5 s.
SILENCE_SECONDS = 60
# With no notebook, a paused run, or one in line behind it, would wait for ever.
_AT_WORK = (State.STARTING, State.RUNNING, State.RECOVERING)
_CHECK_MILLISECONDS = 500
_NOTICE_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Limits(SchedulerPlugin):
    """`time` counts from the first worker's arrival, so waiting in a queue is free."""

    name = "nbcluster-limits"
    idempotent = True

    def __init__(self, time: float, idle: float) -> None:
        self._time, self._idle = time, idle

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._last_use = time.monotonic() + max(0, REGISTRATION_SECONDS - self._idle)
        self._deadline: float | None = None
        self._has_warned = self._time <= WARNING_SECONDS
        scheduler.idle_timeout = None
        timer = PeriodicCallback(self._check, _CHECK_MILLISECONDS)
        scheduler.periodic_callbacks[self.name] = timer
        timer.start()

    async def _check(self) -> None:
        now = time.monotonic()
        if self._deadline is None and self._scheduler.workers:
            self._deadline = now + self._time
        if self._deadline is not None and now >= self._deadline:
            await self._end("The cluster has reached its --time limit, and is stopping.")
        elif self._is_in_use():
            self._last_use = now
        elif now - self._last_use >= self._idle:
            await self._end("The cluster has reached its --idle limit, and is stopping.")
        if self._deadline and now >= self._deadline - WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            self._tell(
                f"The cluster reaches its --time limit in {WARNING_SECONDS // 60} minutes. "
                "Stop a run before then to keep its model."
            )

    def _is_in_use(self) -> bool:
        # Dask keeps this one client for itself.
        clients = (c for name, c in self._scheduler.clients.items() if name != "fire-and-forget")
        if any(metrics.time() - client.last_seen < SILENCE_SECONDS for client in clients):
            return True
        # Until a notebook has connected, there is no such handler.
        summaries: Any = self._scheduler.handlers.get("nbcluster_summaries")
        runs = decode(summaries(), list[RunSummary]) if summaries else []
        return any(run.state in _AT_WORK for run in runs)

    def _tell(self, text: str) -> None:
        logger.warning(text)
        # Every Dask client prints this topic.
        self._scheduler.log_event("print", {"args": (text,), "file": 2, "flush": True})

    async def _end(self, why: str) -> None:
        self._tell(why)
        # Closing drops the messages that clients have not yet been sent.
        await asyncio.sleep(_NOTICE_SECONDS)
        await self._scheduler.close(reason=why)
