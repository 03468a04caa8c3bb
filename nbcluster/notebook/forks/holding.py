"""Which of the notebook's names hold the results of which run, among a run and its forks."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

from nbcluster.client.run.tracker import RunTracker
from nbcluster.shipping.results import is_machinery

_ABSENT = object()

# Tells whether a value is the one that it was made for.
_Mark = Callable[[object], bool]

# By the first run. The cells and panels of its family keep it alive.
_holdings: weakref.WeakValueDictionary[RunTracker, "Holding"] = weakref.WeakValueDictionary()


def holding_of(first: RunTracker, run: RunTracker, namespace: dict[str, Any]) -> "Holding":
    """For a cell that follows `run`, which is `first` or comes from it."""
    if (holding := _holdings.get(first)) is None:
        is_new = run is first and run.results is None
        holding = _holdings[first] = Holding(namespace, has_inputs=is_new)
    return holding


class Holding:
    """One run's results can take the place of another's, and give it back."""

    def __init__(self, namespace: dict[str, Any], *, has_inputs: bool) -> None:
        """With `has_inputs`, the namespace is still what the first run was sent."""
        self._namespace, self._has_inputs = namespace, has_inputs
        # Each name as the family found it, or last set it.
        self._marks = {n: _mark(v) for n, v in list(namespace.items()) if not is_machinery(n)}
        # By name: the run that set it.
        self._owners: dict[str, RunTracker] = {}
        # By run: what later results have replaced. Under None are the first run's inputs.
        self._replaced: defaultdict[RunTracker | None, dict[str, Any]] = defaultdict(dict)
        # By run: the changed inputs of which it has brought copies, as a fork does.
        self._copies: defaultdict[RunTracker, set[str]] = defaultdict(set)
        # By run: every name that it has set.
        self._given: defaultdict[RunTracker, dict[str, None]] = defaultdict(dict)

    def names_of(self, run: RunTracker) -> list[str]:
        """Those that hold its results now, models first. An import is the same from any run."""
        owned = [name for name, owner in list(self._owners.items()) if owner is run]
        values = {n: self._namespace.get(n, _ABSENT) for n in owned if not self._is_rebound(n)}
        kinds = {name: type(value) for name, value in values.items() if value is not _ABSENT}
        names = [name for name, kind in kinds.items() if not issubclass(kind, ModuleType)]
        return sorted(names, key=lambda name: not _is_a_model(kinds[name]))

    def rebound(self, run: RunTracker) -> list[str]:
        """The names of its results to which other cells have since given a value."""
        results = run.open()
        names = [*results.changed, *results.values, *self._given[run], *results.deleted]
        return [name for name in dict.fromkeys(names) if self._is_rebound(name)]

    def merge(self, run: RunTracker, skip: Collection[str] = ()) -> list[str]:
        """Put its results in the notebook. Returns the names whose values are no longer held."""
        results, namespace = run.open(), self._namespace
        self._copies[run] |= results.values.keys() & results.changed
        # A cell changes its inputs in place, so their names must lead to those objects again.
        values = self._inputs(set(results.changed) - self._copies[run])
        values |= self._replaced[run] | results.values
        held = {*values, *skip, *self.names_of(run)}
        lost = [name for name in (*results.changed, *self._given[run]) if name not in held]
        values = {name: value for name, value in values.items() if name not in skip}
        # A run alone has nothing to give back, and would only keep an old model alive.
        for name in values if run.forks or run.parent else ():
            if name in namespace and not self._is_rebound(name):
                self._replaced[self._owners.get(name)][name] = namespace[name]
        results.merge(namespace, skip)
        namespace.update(values)
        self._marks |= {name: _mark(value) for name, value in values.items()}
        self._owners |= dict.fromkeys(values, run)
        self._given[run] |= dict.fromkeys(values)
        return list(dict.fromkeys(lost))

    def _inputs(self, names: set[str]) -> dict[str, Any]:
        """As the first run was sent them, where the notebook or this still has them."""
        found = {name: self._namespace[name] for name in names if self._is_as_found(name)}
        found |= {name: self._replaced[None][name] for name in names & self._replaced[None].keys()}
        return {name: found[name] for name in sorted(found)} if self._has_inputs else {}

    def _is_rebound(self, name: str) -> bool:
        value, mark = self._namespace.get(name, _ABSENT), self._marks.get(name)
        return value is not _ABSENT and not (mark and mark(value))

    def _is_as_found(self, name: str) -> bool:
        return name in self._namespace and name not in self._owners and not self._is_rebound(name)


def _is_a_model(kind: type) -> bool:
    return hasattr(kind, "fit") or hasattr(kind, "forward")


def _mark(value: object) -> _Mark:
    """It keeps nothing large alive."""
    if value is None or type(value) in (bool, int, float):
        return lambda other: other is value
    try:
        held = weakref.ref(value)
    except TypeError:
        identity = id(value), type(value)
        return lambda other: (id(other), type(other)) == identity
    return lambda other: other is not None and other is held()
