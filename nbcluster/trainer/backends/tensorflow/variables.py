"""Keeping the replicas' copies of variables equal, and knowing which variables exist."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.gang import Gang

_alive: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
on_creation: list[Callable[[Any], None]] = []


def track(variable: Any) -> Any:
    _alive[id(variable)] = variable
    for callback in on_creation:
        callback(variable)
    return variable


def alive() -> list[Any]:
    """Every variable made under the strategy that is still in use."""
    return list(_alive.values())


def copies(variable: Any) -> Sequence[Any]:
    """A Keras or TensorFlow variable's copies on this rank's devices."""
    inner = variable._value if hasattr(variable, "_initializer") else variable
    return inner.values if isinstance(inner, tf.distribute.DistributedValues) else [inner]


def read(variables: Sequence[Any]) -> np.ndarray:
    """The values end to end, averaged over this rank's devices."""
    means = (sum(copy.numpy() for copy in copies(v)) / len(copies(v)) for v in variables)
    return np.concatenate([np.ravel(mean) for mean in means])


def write(variables: Sequence[Any], flat: np.ndarray) -> None:
    ends = np.cumsum([variable.shape.num_elements() for variable in variables])
    for variable, values in zip(variables, np.split(flat, ends[:-1]), strict=True):
        for copy in copies(variable):
            copy.assign(values.reshape(copy.shape).astype(copy.dtype.as_numpy_dtype))


def floating(variables: Sequence[Any]) -> list[Any]:
    return [variable for variable in variables if tf.as_dtype(variable.dtype).is_floating]


def average(gang: Gang, variables: Sequence[Any]) -> None:
    if variables and gang.replicas > 1:
        write(variables, gang.sum_ranks(read(variables), "average") / gang.ranks)


def make_equal(gang: Gang, variables: Sequence[Any]) -> bool:
    """Give all ranks rank 0's values if theirs differ, and say whether they did."""
    variables = floating(variables)
    if gang.ranks == 1 or not variables:
        return False
    # Squares, so that reordering the sums on a GPU stays far below a real difference.
    checks = [float(np.square(copies(v)[0].numpy(), dtype=np.float64).sum()) for v in variables]
    table = gang.table(checks, "checksum")
    if np.allclose(table, table[0], rtol=1e-6, atol=0, equal_nan=True):
        return False
    values = read(variables)
    write(variables, gang.sum_ranks(values if gang.rank == 0 else np.zeros_like(values), "equal"))
    return True
