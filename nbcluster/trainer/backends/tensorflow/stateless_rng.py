"""`tf.random` in a training step, with its state in variables that a checkpoint can hold.

TensorFlow's stateful ops keep a Philox counter inside their kernels. Its stateless ops give the
same numbers when handed that counter.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from nbcluster.trainer.tf_io.tensors import Tensor

# How far a kernel moves its counter for each number.
_STRIDE = 256
_Key = tuple[Any, ...]


class Counters:
    def __init__(self) -> None:
        self._seed = 0
        self._variables: dict[_Key, Any] = {}
        # From a checkpoint, for ops that are yet to be traced.
        self._pending: dict[_Key, int] = {}
        # The outermost functions whose draws were traced as TensorFlow's own.
        self.uncounted: set[str] = set()

    def note_uncounted(self) -> None:
        graph = tf.compat.v1.get_default_graph()
        while graph.outer_graph.building_function:
            graph = graph.outer_graph
        self.uncounted.add(graph.name)

    def reset(self, seed: int) -> None:
        self.uncounted.clear()
        self._seed, self._variables, self._pending = seed, {}, {}

    def restart_seeded(self) -> None:
        for key, variable in self._variables.items():
            if key[0] != "unseeded":
                variable.assign(0)
        self._pending = {key: n for key, n in self._pending.items() if key[0] == "unseeded"}

    def reserve(
        self, seeds: tuple[int, int] | None, replica: int, shape: Any
    ) -> tuple[Tensor, Tensor]:
        """The key and counter for one draw. Unseeded ops share one, however they are traced."""
        name = (tf.compat.v1.get_default_graph().name, *seeds) if seeds else ("unseeded", replica)
        first, second = seeds or (self._seed + 1, replica + 1)
        if name not in self._variables:
            with tf.init_scope():
                start = self._pending.pop(name, 0)
                self._variables[name] = ResourceVariable(start, dtype=tf.int64, trainable=False)
        step = _STRIDE * tf.reduce_prod(tf.cast(shape, tf.int64))
        count = self._variables[name].assign_add(step) - step
        counter = tf.stack([count, tf.constant(second, tf.int64)])
        return tf.constant([first], tf.uint64), tf.bitcast(counter, tf.uint64)

    def save(self) -> dict[_Key, int]:
        return self._pending | {key: int(count.numpy()) for key, count in self._variables.items()}

    def load(self, counts: dict[_Key, int]) -> None:
        self._pending = dict(counts)
        for key, variable in self._variables.items():
            variable.assign(self._pending.pop(key, 0))
