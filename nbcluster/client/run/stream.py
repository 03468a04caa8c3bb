"""A run's events, each once, also across the loss of its scheduler."""

import time
from collections.abc import Callable, Iterator

from dask.utils import format_time
from msgspec.structs import replace

from nbcluster import settings
from nbcluster.client.connect.connection import Connection, RunGoneError, SchedulerLostError
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Event, Notice, Scalars, State, StateChanged
from nbcluster.protocol.spec import RunSpec

_RETRY_SECONDS = 0.5
_THINNED = (
    "The scheduler has thinned this long run's older points, and kept each curve's highs and lows. "
    "Event files that a notebook wrote as it trained have them all."
)


class EventStream:
    def __init__(
        self,
        connection: Connection,
        spec: RunSpec,
        resubmit: Callable[[], str] | None,
        is_wanted: Callable[[], bool],
    ) -> None:
        """`resubmit` gives the run to a new scheduler, and returns its new id."""
        self._connection, self._resubmit, self._is_wanted = connection, resubmit, is_wanted
        self._run, self._cursor, self._was_thinned = spec.id, 0, False
        self._restarts_left = (
            spec.max_restarts if connection.may_come_back and not spec.sweep else 0
        )
        self._state = State.QUEUED
        # Of each series, how many points have come.
        self._points = dict(spec.origin.counts.points) if spec.origin else {}

    def read(self) -> Iterator[Event]:
        """It waits a while if there is none."""
        try:
            self._cursor, added, is_thinned = self._connection.events(self._run, self._cursor)
        except (SchedulerLostError, RunGoneError) as error:
            yield from self._outlast(error)
            return
        if is_thinned and not self._was_thinned:
            self._was_thinned = True
            yield Notice(_THINNED)
        for event in added:
            if isinstance(event, StateChanged):
                self._state = event.state
            yield self._new_points(event) if isinstance(event, Scalars) else event

    def _new_points(self, scalars: Scalars) -> Scalars:
        """A run that goes on from a stored checkpoint makes those after it again."""
        new = dict(scalars.points)
        for key, before in scalars.before.items():
            had, points = self._points.get(key, 0), new.pop(key, [])
            self._points[key] = max(had, before + len(points))
            if points := points[max(had - before, 0) :]:
                new[key] = points
        return replace(scalars, points=new)

    def _outlast(self, loss: ClusterError) -> Iterator[Event]:
        seconds = settings.seconds("recovery.scheduler")
        if not (self._restarts_left and seconds and self._is_wanted()):
            raise loss
        yield StateChanged(State.RECOVERING)
        yield Notice(
            f"The scheduler at {self._connection.address} is lost. If it is back within "
            f"{format_time(seconds)} (the setting nbcluster.recovery.scheduler), the run goes on."
        )
        deadline = time.monotonic() + seconds
        while not self._connection.reconnect():
            if time.monotonic() > deadline or not self._is_wanted():
                raise loss
            time.sleep(_RETRY_SECONDS)
        if any(run.id == self._run for run in self._connection.summaries()):
            yield StateChanged(self._state)
        elif self._resubmit:
            self._restarts_left -= 1
            self._run, self._cursor = self._resubmit(), 0
        else:
            raise ClusterError("The scheduler has been restarted, and no longer has the run.")
