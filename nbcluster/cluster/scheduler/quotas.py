"""A teacher's limits on each run."""

from dataclasses import dataclass

from nbcluster import settings
from nbcluster.cluster.scheduler.live_run import LiveRun
from nbcluster.protocol.durations import duration, spell

# For a stopped cell to finish. One with no training loop takes no notice of Stop.
WIND_DOWN_SECONDS = 60


@dataclass(frozen=True)
class Quotas:
    most_workers: int | None = None
    longest_run: int | None = None
    longest_pause: int | None = None
    failure_grace: float = 2

    @classmethod
    def from_settings(cls) -> "Quotas":
        return cls(
            settings.count("limits.most-workers") if settings.get("limits.most-workers") else None,
            _length("limits.longest-run"),
            _length("limits.longest-pause"),
            settings.seconds("failure-grace"),
        )

    def __str__(self) -> str:
        run, pause = (
            "no limit" if seconds is None else spell(seconds)
            for seconds in (self.longest_run, self.longest_pause)
        )
        workers = self.most_workers or "no limit"
        return f"Most workers: {workers}; longest run: {run}; longest pause: {pause}"

    def breach(self, run: LiveRun, now: float) -> str | None:
        if run.admitted is None:
            return None
        if self.longest_run is not None and now - run.admitted > self.longest_run:
            return f"this cluster's limit for a run, {spell(self.longest_run)}"
        if self.longest_pause is not None and run.paused_for(now) > self.longest_pause:
            return f"this cluster's limit for a pause, {spell(self.longest_pause)}"
        return None


def _length(key: str) -> int | None:
    """A bare number is refused: Dask would read seconds where a teacher means minutes."""
    value = settings.get(key)
    return None if value is None else duration(f"The setting nbcluster.{key}", value)
