"""One set of values, and the run that tries it."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nbcluster.client.run.handle import Run
from nbcluster.client.run.record import RunRecord, Series
from nbcluster.client.sweep.metric import Metric
from nbcluster.client.sweep.result_store import ResultStore
from nbcluster.protocol.events import State
from nbcluster.protocol.spec import Failure


class Trial:
    """One of a sweep's runs. A `Sweep` makes it."""

    def __init__(self, number: int, name: str, params: dict[str, Any], keeper: ResultStore) -> None:
        self._number, self._params, self._keeper = number, params, keeper
        self._run: Run | None = None
        # The sweep's own, and so under the sweep's lock.
        self._record = RunRecord(name)
        self._seen = 0
        self._value: float | None = None
        self._stop_wanted = self._stop_sent = self._pruned = False

    @property
    def params(self) -> dict[str, Any]:
        """The swept names, with this trial's values."""
        return dict(self._params)

    @property
    def run(self) -> Run:
        assert self._run is not None, "a sweep hands out only trials that have begun"
        return self._run

    @property
    def value(self) -> float | None:
        """The last value of the sweep's metric, if it has reported any."""
        return self._value

    def __repr__(self) -> str:
        return f"<Trial {self._record.name}: {self._settings}, {self._state}>"

    def __reduce__(self) -> tuple[Callable[..., object], tuple[()], dict[str, Any]]:
        # What a later %%cluster cell can use of it.
        return SimpleNamespace, (), {"params": self.params, "value": self.value}

    @property
    def _settings(self) -> str:
        return ", ".join(f"{name}={shown(value)}" for name, value in self._params.items())

    @property
    def _state(self) -> str:
        """Its run's, or waiting, skipped or pruned."""
        if self._run is None:
            return "skipped" if self._stop_wanted else "waiting"
        state = self._record.state
        return "pruned" if self._pruned and state is State.STOPPED else state.value

    @property
    def _is_live(self) -> bool:
        return self._run is not None and not self._record.state.ended

    @property
    def _failure(self) -> Failure | None:
        return self._record.outcome.failure if self._record.outcome else None

    def _curve(self, metric: Metric) -> Series | None:
        key = metric.key_in(self._record.series)
        return self._record.series[key] if key else None

    def _measure(self, metric: Metric) -> None:
        curve = self._curve(metric)
        self._value = curve.values[-1] if curve and curve.values else None


def shown(value: object) -> str:
    """A value in a table. One drawn from a range has more digits than anyone reads."""
    return f"{value:.5g}" if isinstance(value, float) and len(repr(value)) > 8 else repr(value)
