"""The public faces of a sweep and its trials."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nbcluster.client.handles import one_for_each
from nbcluster.client.run.handle import Run, run_handle
from nbcluster.client.sweep.standings import Standings
from nbcluster.client.sweep.trial import TrialState
from nbcluster.protocol.errors import ClusterError

# They pickle as plain data, so that a later %%cluster cell can read `sweep.best.params`.
_Reduced = tuple[Callable[..., object], tuple[()], dict[str, Any]]


class Trial:
    """One of a sweep's runs. A `Sweep` makes it."""

    def __init__(self, trial: TrialState) -> None:
        self._trial = trial

    @property
    def params(self) -> dict[str, Any]:
        """The swept names, with this trial's values."""
        return dict(self._trial.params)

    @property
    def run(self) -> Run:
        """The run that tries them."""
        return run_handle(self._trial.run)

    @property
    def value(self) -> float | None:
        """The last value of the sweep's metric, if it has reported any."""
        return self._trial.value

    def __repr__(self) -> str:
        return f"<Trial {self._trial.record.name}: {self._trial.settings}, {self._trial.state}>"

    def __reduce__(self) -> _Reduced:
        return SimpleNamespace, (), {"params": self.params, "value": self.value}


_trial_handle = one_for_each(Trial)


class Sweep:
    """One cell, run once for each set of values. `Cluster.submit(..., sweep=...)` makes it."""

    def __init__(self, standings: Standings) -> None:
        self._standings = standings

    @property
    def name(self) -> str:
        """As given, or else `sweep-1` and so on. Its trials are `NAME.1`, `NAME.2` and so on."""
        return self._standings.name

    @property
    def trials(self) -> list[Trial]:
        """Those that have begun, in order."""
        return [_trial_handle(trial) for trial in self._standings.begun()]

    @property
    def best(self) -> Trial:
        """The trial with the best final value of the metric. Waits and raises as `result` does."""
        return _trial_handle(self._standings.wait_for_best())

    def table(self) -> list[dict[str, Any]]:
        """Return a row for each trial as it stands now, best first. `pandas.DataFrame` takes it."""
        return self._standings.table()

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the sweep to end, then return the best trial's `Run.result()`.

        Args:
            timeout: The most seconds to wait. None is no limit.

        Raises:
            ClusterError: If no trial is best. It is a `RemoteError` if they all failed.
            TimeoutError: If the sweep has not ended in time. It goes on.
        """
        return run_handle(self._standings.wait_for_best(timeout).run).result()

    def stop(self) -> None:
        """Stop the trials in progress and begin no more. The best so far is then the best."""
        self._standings.halt()

    def __repr__(self) -> str:
        return f"<Sweep {self._standings.headline()}>"

    def __reduce__(self) -> _Reduced:
        standings = self._standings
        if not standings.ended.is_set():
            raise ClusterError(f"{self.name} has not ended")
        best = {"best": _trial_handle(standings.best)} if standings.best else {}
        return SimpleNamespace, (), {"name": self.name, "trials": self.trials, **best}
