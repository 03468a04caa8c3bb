"""TensorFlow's tensors and variables, wherever they were made."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

Tensor = Any


def copies(variable: Any) -> Sequence[Any]:
    """A Keras or TensorFlow variable's copies on this rank's devices."""
    inner = variable._value if hasattr(variable, "_initializer") else variable
    return inner.values if isinstance(inner, tf.distribute.DistributedValues) else [inner]
