"""A teacher's limits on each run."""

from dataclasses import dataclass

from dask.utils import format_time

from nbcluster import settings
from nbcluster.cluster.live import LiveRun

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
            settings.get("limits.most-workers"),
            settings.seconds_or_none("limits.longest-run"),
            settings.seconds_or_none("limits.longest-pause"),
            settings.seconds("failure-grace"),
        )

    def __str__(self) -> str:
        run, pause = (
            "no limit" if seconds is None else format_time(seconds)
            for seconds in (self.longest_run, self.longest_pause)
        )
        workers = self.most_workers or "no limit"
        return f"Most workers: {workers}; longest run: {run}; longest pause: {pause}"

    def breach(self, run: LiveRun, now: float) -> str | None:
        if run.admitted is None:
            return None
        if self.longest_run is not None and now - run.admitted > self.longest_run:
            return f"this cluster's limit for a run, {format_time(self.longest_run)}"
        if self.longest_pause is not None and run.paused_for(now) > self.longest_pause:
            return f"this cluster's limit for a pause, {format_time(self.longest_pause)}"
        return None
