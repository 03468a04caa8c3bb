"""One set of values, and the run that tries it."""

from dataclasses import dataclass
from typing import Any

from nbcluster.client.run.record import RunRecord, Series
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.sweep.metric import Metric
from nbcluster.client.sweep.result_store import ResultStore
from nbcluster.protocol.events import State
from nbcluster.protocol.spec import Failure


@dataclass(eq=False)
class TrialState:
    number: int
    params: dict[str, Any]
    store: ResultStore
    # The sweep's own, and so under the sweep's lock. It has taken in `seen` events.
    record: RunRecord
    seen: int = 0
    # None until it has begun.
    tracker: RunTracker | None = None
    value: float | None = None
    stop_wanted: bool = False
    stop_sent: bool = False
    pruned: bool = False

    @property
    def run(self) -> RunTracker:
        assert self.tracker, "only a trial that has begun has a run"
        return self.tracker

    @property
    def settings(self) -> str:
        return ", ".join(f"{name}={shown(value)}" for name, value in self.params.items())

    @property
    def state(self) -> str:
        """Its run's, or waiting, skipped or pruned."""
        if self.tracker is None:
            return "skipped" if self.stop_wanted else "waiting"
        state = self.record.state
        return "pruned" if self.pruned and state is State.STOPPED else state.value

    @property
    def is_live(self) -> bool:
        return self.tracker is not None and not self.record.state.ended

    @property
    def failure(self) -> Failure | None:
        return self.record.outcome.failure if self.record.outcome else None

    def curve(self, metric: Metric) -> Series | None:
        key = metric.key_in(self.record.series)
        return self.record.series[key] if key else None

    def measure(self, metric: Metric) -> None:
        curve = self.curve(metric)
        self.value = curve.values[-1] if curve and curve.values else None


def shown(value: object) -> str:
    """A value in a table. One drawn from a range has more digits than anyone reads."""
    return f"{value:.5g}" if isinstance(value, float) and len(repr(value)) > 8 else repr(value)
