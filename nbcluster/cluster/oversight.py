"""A teacher's limits on each run."""

from dataclasses import dataclass

from dask.utils import format_time

from nbcluster import settings
from nbcluster.cluster.live import LiveRun
from nbcluster.protocol.events import State

# For a stopped cell to finish. One with no training loop takes no notice of Stop.
WIND_DOWN_SECONDS = 60


@dataclass(frozen=True)
class Rules:
    most_workers: int | None = None
    longest_run: float | None = None
    longest_pause: float | None = None
    failure_grace: float = 2

    @classmethod
    def from_settings(cls) -> "Rules":
        return cls(
            settings.get("share.most-workers"),
            settings.seconds_or_none("share.longest-run"),
            settings.seconds_or_none("share.longest-pause"),
            settings.seconds("failure-grace"),
        )

    def breach(self, run: LiveRun, now: float) -> str | None:
        if run.admitted is None:
            return None
        if self.longest_run is not None and now - run.admitted > self.longest_run:
            return f"this cluster's limit for a run, {format_time(self.longest_run)}"
        paused_for = now - run.state_since if run.state is State.PAUSED else 0
        if self.longest_pause is not None and paused_for > self.longest_pause:
            return f"this cluster's limit for a pause, {format_time(self.longest_pause)}"
        return None
