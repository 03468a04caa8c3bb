"""Knowing which variables exist, and where their copies are."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nbcluster.trainer.tf_io.tensors import copies


class Variables:
    """Every variable made under the strategy that is still in use, other than an input's."""

    def __init__(self) -> None:
        self.alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.on_creation: list[Callable[[Any], None]] = []

    def leave_to_input(self, variables: Sequence[Any]) -> None:
        """An input pipeline writes to these at any time, so the split check must not."""
        counters = {id(c) for v in variables if v.dtype.is_integer for c in copies(v)}
        for key, variable in list(self.alive.items()) if counters else ():
            if id(copies(variable)[0]) in counters:
                del self.alive[key]

    def track(self, variable: Any) -> Any:
        self.alive[id(variable)] = variable
        for callback in self.on_creation:
            callback(variable)
        return variable
