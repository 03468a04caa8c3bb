"""`tf.random` in a training step, with its state in variables that a checkpoint can hold.

TensorFlow's stateful ops keep a Philox counter inside their kernels. Its stateless ops give the
same numbers when handed that counter.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from nbcluster.trainer.backends.tensorflow.gang import Tensor

# How far a kernel moves its counter for each number.
_STRIDE = 256
_Key = tuple[Any, ...]


class _Counts:
    seed = 0
    variables: dict[_Key, Any]
    # From a checkpoint, for ops that are yet to be traced.
    pending: dict[_Key, int]


# The outermost functions whose draws were traced as TensorFlow's own.
uncounted: set[str] = set()


def note_uncounted() -> None:
    graph = tf.compat.v1.get_default_graph()
    while graph.outer_graph.building_function:
        graph = graph.outer_graph
    uncounted.add(graph.name)


def reset(seed: int) -> None:
    uncounted.clear()
    _Counts.seed, _Counts.variables, _Counts.pending = seed, {}, {}


reset(0)


def restart_seeded() -> None:
    for key, variable in _Counts.variables.items():
        if key[0] != "unseeded":
            variable.assign(0)
    _Counts.pending = {key: n for key, n in _Counts.pending.items() if key[0] == "unseeded"}


def reserve(seeds: tuple[int, int] | None, replica: int, shape: Any) -> tuple[Tensor, Tensor]:
    """The key and counter for one draw. Unseeded ops share a counter, however they are traced."""
    name = (tf.compat.v1.get_default_graph().name, *seeds) if seeds else ("unseeded", replica)
    first, second = seeds or (_Counts.seed + 1, replica + 1)
    if name not in _Counts.variables:
        with tf.init_scope():
            start = _Counts.pending.pop(name, 0)
            _Counts.variables[name] = ResourceVariable(start, dtype=tf.int64, trainable=False)
    step = _STRIDE * tf.reduce_prod(tf.cast(shape, tf.int64))
    count = _Counts.variables[name].assign_add(step) - step
    counter = tf.stack([count, tf.constant(second, tf.int64)])
    return tf.constant([first], tf.uint64), tf.bitcast(counter, tf.uint64)


def save() -> dict[_Key, int]:
    return _Counts.pending | {key: int(count.numpy()) for key, count in _Counts.variables.items()}


def load(counts: dict[_Key, int]) -> None:
    _Counts.pending = dict(counts)
    for key, variable in _Counts.variables.items():
        variable.assign(_Counts.pending.pop(key, 0))
