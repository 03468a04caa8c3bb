"""Knowing which variables exist, and where their copies are."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


class Variables:
    """Every variable made under the strategy that is still in use."""

    def __init__(self) -> None:
        self.alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.on_creation: list[Callable[[Any], None]] = []

    def track(self, variable: Any) -> Any:
        self.alive[id(variable)] = variable
        for callback in self.on_creation:
            callback(variable)
        return variable


def copies(variable: Any) -> Sequence[Any]:
    """A Keras or TensorFlow variable's copies on this rank's devices."""
    inner = variable._value if hasattr(variable, "_initializer") else variable
    return inner.values if isinstance(inner, tf.distribute.DistributedValues) else [inner]
