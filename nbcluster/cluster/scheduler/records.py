"""What the scheduler holds of each run, live or ended, and for how long."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from nbcluster import settings
from nbcluster.cluster.scheduler.event_log import EventLog
from nbcluster.cluster.scheduler.live_run import LiveRun
from nbcluster.protocol.events import Ended, Event, State
from nbcluster.protocol.spec import Blob
from nbcluster.protocol.summary import RunSummary


@dataclass
class Record:
    run: LiveRun
    log: EventLog = field(default_factory=EventLog)
    grew: asyncio.Event = field(default_factory=asyncio.Event)
    end: Ended | None = None
    ended_at: float | None = None
    # A kernel has fetched its results, so its blobs are only cached.
    is_claimed: bool = False
    # When a kernel last asked for its events.
    followed_at: float = field(default_factory=time.monotonic)

    def add(self, event: Event) -> None:
        self.log.add(event)
        if isinstance(event, Ended):
            self.end, self.ended_at = event, time.monotonic()
        self.grew.set()

    @property
    def needed_blobs(self) -> list[Blob]:
        """Results refer to the inputs, so a kernel that attaches needs both."""
        if self.is_claimed:
            return []
        run, results = self.run, self.end.outcome.blobs if self.end else []
        return [*run.spec.blobs, *(run.checkpoint.blobs if run.checkpoint else []), *results]

    def is_forsaken(self, kernels: Collection[str]) -> bool:
        """A trial that would wait, or hold its workers, for a sweep whose kernel has died."""
        run = self.run
        if self.end or not run.spec.sweep or run.spec.kernel in kernels or run.limited_at:
            return False
        is_unseen = time.monotonic() - self.followed_at > run.spec.limits.wait_seconds
        return is_unseen and run.state in (State.QUEUED, State.PAUSED)

    def summary(self, kernels: Collection[str]) -> RunSummary:
        run, spec, now = self.run, self.run.spec, self.ended_at or time.monotonic()
        is_queued = run.admitted is None and not self.end
        return RunSummary(
            spec.id,
            spec.name,
            spec.user,
            spec.kernel,
            self.end.state if self.end else run.state,
            len(run.gang) or (spec.workers[1] if spec.workers else 0),
            run.place.place if run.place and is_queued else None,
            run.progress,
            (now if run.admitted is None else run.admitted) - run.submitted,
            None if run.admitted is None else now - run.admitted,
            None if self.ended_at is None else time.monotonic() - self.ended_at,
            spec.sweep,
            spec.kernel in kernels,
            spec.notebook,
        )


def expired(records: dict[str, Record]) -> list[str]:
    """Those past their age, and any over the number or size: claimed first, then the oldest."""
    ended = {key: record for key, record in records.items() if record.ended_at is not None}
    order = sorted(ended, key=lambda key: (not ended[key].is_claimed, ended[key].ended_at))
    oldest = time.monotonic() - settings.seconds("runs-kept-for")
    surplus = max(0, len(order) - max(1, settings.count("runs-kept")))
    size = sum(ended[key].log.size for key in order[surplus:])
    while surplus < len(order) - 1 and size > settings.size("runs-kept-size"):
        size -= ended[order[surplus]].log.size
        surplus += 1
    return order[:surplus] + [k for k in order[surplus:] if (ended[k].ended_at or 0) < oldest]
