"""The ranks and replicas of a run, and the collectives among them."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import collective_ops

from nbcluster.trainer.core import gang
from nbcluster.trainer.core.collective.all_reduce import AllReduce
from nbcluster.trainer.tf_io.tensors import Tensor

# Far from the keys that TensorFlow hands out from 1 upwards.
_REPLICA_GROUP = 1_000_001
_KEYS = 2**31 - 1
STOCK_COLLECTIVE = -1


class Gang(gang.Gang):
    """What lies on the hosts is summed by `hosts`, and what lies on devices by TensorFlow."""

    def __init__(
        self,
        hosts: AllReduce,
        devices: Sequence[str],
        strategy: Any = None,
        *,
        is_spread: bool = False,
    ) -> None:
        """`is_spread` says that the ranks are on several machines."""
        super().__init__(hosts, devices)
        self.strategy = strategy
        # On one machine's CPUs, an exchange takes the very cores that would compute meanwhile.
        self.overlaps = self.replicas > 1 and (is_spread or self.has_devices)
        # Traces and eager calls of TensorFlow's own collectives.
        self.stock_calls = 0
        with tf.device("CPU:0"):
            # The number of TensorFlow's collectives entered, and the latest one's key.
            self._latest = tf.Variable([0, 0], dtype=tf.int64, trainable=False)
        self._tokens = []
        for device in devices if strategy else ():
            with tf.device(device):
                self._tokens.append(tf.Variable(0.0, trainable=False))

    def last_collective(self) -> tuple[int, int]:
        (count, key), (hosts_count, hosts_key) = self._latest.numpy().tolist(), self._hosts.latest
        return count + hosts_count, key ^ hosts_key

    def local_replica(self) -> int:
        context = tf.distribute.get_replica_context()
        return int(context._replica_id) if len(self.devices) > 1 else 0

    def replica(self) -> int:
        return self.own_replicas[self.local_replica()]

    def each_replica(self, function: Callable[[int], Any]) -> Any:
        """Call `function(local index)` on each of this rank's replicas; return the first result."""
        if self.strategy is None:
            return function(0)
        results = {}

        @tf.autograph.experimental.do_not_convert
        def call() -> None:
            index = self.local_replica()
            results[index] = function(index)

        self.strategy.extended.call_for_each_replica(call)
        return results[0]

    def note_collective(self, key: Tensor) -> Any:
        with tf.device("CPU:0"):
            entry = tf.stack([self._latest[0] + 1, tf.cast(key, tf.int64)])
            return self._latest.assign(entry, read_value=False)

    def sum(self, value: Tensor) -> Tensor:
        """The sum over all replicas. Call it from each, in the same order."""
        if self.replicas == 1:
            return value
        if not self.has_devices:
            return self._sum_on_hosts(value)
        if tf.executing_eagerly() and len(self.devices) > 1:
            # Replicas take turns on one thread, so an eager collective would wait for ever.
            return self._sum_eagerly(value)
        self._line_up()
        index = self.local_replica()
        # TensorFlow never frees the record of a key. These collectives run strictly one after
        # another, so those of one size and type can share one.
        size = tf.size(value, out_type=tf.int64)
        key = tf.cast((size * 32 + value.dtype.as_datatype_enum) % _KEYS, tf.int32)
        noted = [self.note_collective(key)] if index == 0 else []
        options = {
            "group_size": self.replicas,
            "group_key": _REPLICA_GROUP,
            "instance_key": key,
            "communication_hint": "nccl" if "GPU" in self.devices[0] else "ring",
            "ordering_token": self._tokens[index].handle,
        }
        with tf.control_dependencies(noted), tf.device(self.devices[index]):
            return collective_ops.all_reduce_v2(value, **options)

    def _sum_on_hosts(self, value: Tensor) -> Tensor:
        if tf.executing_eagerly():
            return tf.constant(self._hosts.sum(value.numpy(), "step"))
        # Uses of one variable keep their order, also across branches and inner functions.
        token = self._tokens[0]
        with tf.control_dependencies([token.read_value()]):
            total = tf.numpy_function(
                partial(self._hosts.sum, purpose="step"), [value], value.dtype
            )
        with tf.control_dependencies([total]):
            token.assign(0.0, read_value=False)
        total.set_shape(value.shape)
        return total

    def _line_up(self) -> None:
        """Have all of this rank's replicas traced up to here before any goes on.

        TensorFlow runs stateful ops in the order traced. One replica's assertion would otherwise
        wait for what follows another's collective, which waits for that assertion.
        """
        replicas_graph = getattr(threading.current_thread(), "graph", None)
        if len(self.devices) > 1 and replicas_graph is tf.compat.v1.get_default_graph():
            tf.distribute.get_replica_context().merge_call(lambda strategy: None)

    def _sum_eagerly(self, value: Tensor) -> Tensor:
        def merge(strategy: Any, per_replica: Any) -> Tensor:
            parts = strategy.experimental_local_results(per_replica)
            parts *= len(self.devices) // len(parts)
            return tf.constant(self.sum_ranks(sum(part.numpy() for part in parts)))

        return tf.distribute.get_replica_context().merge_call(merge, args=(value,))
