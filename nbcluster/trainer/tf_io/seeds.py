"""Seeds for TensorFlow's unseeded ops, so that all ranks shuffle and augment alike.

Setting its global seed would change the numbers of ops that have a seed of their own, and repeat a
dataset's random augmentation every epoch.
"""

import contextlib
import random
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, structured_function
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_random_ops
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from nbcluster.trainer.core.overrides import override

SEEDS = 2**31 - 1
_STATELESS = {
    "random_uniform": tf.random.stateless_uniform,
    "random_uniform_int": tf.random.stateless_uniform,
    "random_standard_normal": tf.random.stateless_normal,
    "truncated_normal": tf.random.stateless_truncated_normal,
}


class _Tracing(threading.local):
    # Of the dataset function that is being traced, if one is.
    counters: list[Any] | None = None
    vectorizing = False
    initial_value = False
    seed_was_ours = False

    @contextlib.contextmanager
    def having(self, name: str, value: object) -> Iterator[None]:
        outer = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, outer)


class Seeds:
    def __init__(self) -> None:
        self._tracing = _Tracing()
        # Not the global generator: drawing from that would shift the seeds of later layers.
        self._stream = random.Random()
        # For graphs, which a pass that skips to a checkpoint traces at other moments.
        self._graph_stream = random.Random()

    def install(self) -> None:
        override(random_seed, "get_seed", self._get_seed)
        override(
            structured_function.StructuredFunctionWrapper, "__init__", self._trace_dataset_function
        )
        for name in _STATELESS:
            override(gen_random_ops, name, partial(self._draw, name))
        for name in ("map", "interleave", "batch"):
            override(dataset_ops.DatasetV2, name, _in_order)

    def seed(self, seed: int) -> None:
        tf.random.set_seed(None)
        self._stream.seed(f"tensorflow {seed}")
        self._graph_stream.seed(f"graphs {seed}")

    def save(self) -> Any:
        operations = getattr(eager.context(), "_rng", None)
        return self._stream.getstate(), operations and operations.getstate()

    def load(self, saved: Any) -> None:
        stream, operations = saved
        self._stream.setstate(stream)
        if operations:
            eager.context()._rng.setstate(operations)

    def _get_seed(self, original: Any, op_seed: Any) -> tuple[Any, Any]:
        # With op determinism, TensorFlow refuses an unseeded op. The run's seed does for it.
        graph = tf.compat.v1.get_default_graph()
        has_seed = op_seed is not None or {graph.seed, eager.global_seed()} != {None}
        first, second = original(op_seed) if has_seed else (None, None)
        self._tracing.seed_was_ours = first is None
        if first is None:
            is_graph = not tf.executing_eagerly() and self._tracing.counters is None
            stream = (
                self._graph_stream if is_graph and not self._tracing.initial_value else self._stream
            )
            first, second = stream.randrange(1, SEEDS), stream.randrange(1, SEEDS)
        return first, second

    def _trace_dataset_function(
        self, original: Any, wrapper: Any, *args: Any, **kwargs: Any
    ) -> None:
        wrapper.counters = []
        with self._tracing.having("counters", wrapper.counters):
            original(wrapper, *args, **kwargs)
        if self._tracing.counters is not None:
            self._tracing.counters += wrapper.counters

    def _draw(self, op: str, original: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        if self._tracing.counters is None or not self._tracing.seed_was_ours:
            return original(shape, *args, **kwargs)
        # A seeded op would start over with each new iterator. A variable goes on counting.
        with tf.init_scope(), tf.device("CPU:0"):
            counter = ResourceVariable(kwargs.get("seed2", 0), dtype=tf.int64, trainable=False)
        self._tracing.counters.append(counter)
        count = tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=2**62, T=tf.int64)
        pair = tf.stack([tf.constant(kwargs.get("seed", 0), tf.int64), tf.reshape(count, [])])
        bounds, dtype = bounds_and_dtype(args, kwargs)
        return _STATELESS[op](shape, pair, *bounds, dtype=dtype)


def bounds_and_dtype(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """From what a random op is given after its shape."""
    if len(args) == 2:
        return args, tf.as_dtype(args[0].dtype)
    return (), args[0] if args else kwargs["dtype"]


def _in_order(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks share out each batch, so they must all see the same order."""
    if kwargs.get("deterministic") is False:
        kwargs["deterministic"] = None
    return original(*args, **kwargs)
