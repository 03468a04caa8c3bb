"""Where trials' values come from: every combination, or Optuna."""

import itertools
import math
from typing import Any

from nbcluster.client.run.record import Series
from nbcluster.client.sweep.metric import Metric
from nbcluster.client.sweep.values import Range, Space

# Trials that must have ended before any is judged against them.
TRIALS_BEFORE_PRUNING = 3


class Grid:
    """Trials are numbered from 1, in the order proposed."""

    def __init__(self, space: Space) -> None:
        lists = {name: values for name, values in space.items() if isinstance(values, list)}
        self._left = (dict(zip(lists, v, strict=True)) for v in itertools.product(*lists.values()))

    def propose(self) -> dict[str, Any]:
        return next(self._left)

    def is_hopeless(self, trial: int, curve: Series) -> bool:
        return False

    def learn(self, trial: int, value: float | None, *, cut_short: bool) -> None:
        """Nothing depends on the results."""


class Search:
    """TPE proposes. A trial whose best so far is worse than the median at that step is hopeless."""

    def __init__(self, space: Space, metric: Metric, trials: int, seed: int) -> None:
        # Here, because it is an extra.
        import optuna

        self._space = space
        self._states = optuna.trial.TrialState
        self._sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=min(max(trials // 3, 3), 10)
        )
        self._random = optuna.samplers.RandomSampler(seed=(seed + 1) % 2**32)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(
            direction="maximize" if metric.maximize else "minimize",
            sampler=self._sampler,
            pruner=optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, n_warmup_steps=1),
        )
        optuna.logging.set_verbosity(verbosity)
        self._asked: list[optuna.Trial] = []
        self._tried: set[str] = set()
        self._points_read: dict[int, int] = {}

    def propose(self) -> dict[str, Any]:
        """Never the same values twice: with one seed, that would be the same trial."""
        self._study.sampler = self._sampler
        while True:
            asked = self._study.ask()
            params = {name: _suggest(asked, name, values) for name, values in self._space.items()}
            if repr(params) not in self._tried:
                self._tried.add(repr(params))
                self._asked.append(asked)
                return params
            self._study.tell(asked, state=self._states.FAIL)
            self._study.sampler = self._random

    def is_hopeless(self, trial: int, curve: Series) -> bool:
        asked, read = self._asked[trial - 1], self._points_read.get(trial, 0)
        new = [point for point in range(read, len(curve.values)) if _is_compared(point)]
        self._points_read[trial] = max(read, len(curve.values))
        for point in new:
            asked.report(curve.values[point], point)
        return bool(new) and (math.isnan(curve.values[-1]) or asked.should_prune())

    def learn(self, trial: int, value: float | None, *, cut_short: bool) -> None:
        asked = self._asked[trial - 1]
        if value is None:
            self._study.tell(asked, state=self._states.FAIL)
        elif cut_short or not math.isfinite(value):
            # Unlike a failed trial, a pruned one steers the search away from its values.
            self._study.tell(asked, state=self._states.PRUNED)
        else:
            self._study.tell(asked, value)


def _suggest(asked: Any, name: str, values: list[Any] | Range) -> Any:
    if isinstance(values, list):
        # By position, since Optuna's choices cannot be tuples or dicts.
        return values[asked.suggest_categorical(name, range(len(values)))]
    suggest = asked.suggest_int if values.is_whole else asked.suggest_float
    return suggest(name, values.low, values.high, log=values.log)


def _is_compared(point: int) -> bool:
    """The first hundred, then ever fewer: each report costs as much as all before it."""
    return bool(point % 10 ** max(len(str(point)) - 2, 0) == 0)
