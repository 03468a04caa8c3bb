"""Outside a step all ranks draw the same numbers; inside one, replicas draw different ones.

Setting TensorFlow's global seed would change the numbers of ops that have a seed of their own,
and repeat a dataset's random augmentation every epoch. So only unseeded ops are given seeds.
"""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, structured_function
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model import save_context

from nbcluster.keras_compat import GLOBAL_SEED_GENERATOR, global_state, seed_generator
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.gang import Tensor
from nbcluster.trainer.backends.tensorflow.stateless_rng import Counters
from nbcluster.trainer.backends.tensorflow.variables import copies
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.core.seeds import seed_python

_SEEDS = 2**31 - 1
_REPLICA_STRIDE = 15_485_863
# Held still, a uniform draw is high enough for dropout to keep every unit.
_UNIFORM, _NORMAL = 0.9375, 0.5
# For each stateful op: its stateless function, its Philox op, and its value when held still.
_OPS = {
    "random_uniform": (tf.random.stateless_uniform, "stateless_random_uniform_v2", _UNIFORM),
    "random_uniform_int": (tf.random.stateless_uniform, "stateless_random_uniform_int_v2", 0),
    "random_standard_normal": (tf.random.stateless_normal, "stateless_random_normal_v2", _NORMAL),
    "truncated_normal": (
        tf.random.stateless_truncated_normal,
        "stateless_truncated_normal_v2",
        _NORMAL,
    ),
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


class Randomness:
    def __init__(self, context: Context) -> None:
        self._context, self._tracing, self.counters = context, _Tracing(), Counters()
        # Not the global generator: drawing from that would shift the seeds of later layers.
        self._stream = random.Random()
        # For graphs, which a pass that skips to a checkpoint traces at other moments.
        self._graph_stream = random.Random()

    def install(self) -> None:
        override(random_seed, "get_seed", self._get_seed)
        override(keras.random.SeedGenerator, "next", self._next_seed)
        override(type(tf.Variable), "__call__", self._create_variable)
        override(
            structured_function.StructuredFunctionWrapper, "__init__", self._trace_dataset_function
        )
        override(parallel_for, "_pfor_impl", self._vectorize)
        override(eager, "set_global_seed", self._set_global_seed)
        for name, (stateless, philox, still) in _OPS.items():
            override(gen_random_ops, name, self._stateful(stateless, philox, still))
            override(gen_stateless_random_ops_v2, philox, self._stateless(still))
        for name in ("map", "interleave", "batch"):
            override(dataset_ops.DatasetV2, name, _in_order)

    def seed(self, seed: int) -> None:
        seed_python(seed)
        tf.random.set_seed(None)
        self._stream.seed(f"tensorflow {seed}")
        self._graph_stream.seed(f"graphs {seed}")
        self.counters.reset(seed)

    def save(self) -> Any:
        generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
        operations = getattr(eager.context(), "_rng", None)
        return (
            self._stream.getstate(),
            operations and operations.getstate(),
            generator and [copies(generator.state)[0].numpy()],
            self.counters.save(),
        )

    def load(self, saved: Any) -> None:
        stream, operations, generator, counts = saved
        self._stream.setstate(stream)
        if operations:
            eager.context()._rng.setstate(operations)
        if generator:
            seed_generator.global_seed_generator().state.assign(generator[0])
        self.counters.load(counts)

    def _replica(self) -> int:
        step = self._context.step
        if step is None or step.plan.whole or self._tracing.initial_value:
            return 0
        return step.gang.replica()

    def _get_seed(self, original: Any, op_seed: Any) -> tuple[Any, Any]:
        if self._context.is_checking and not self._tracing.initial_value:
            # A check comes when there is time for one, and must not shift later draws.
            return 1, 1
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
            first, second = stream.randrange(1, _SEEDS), stream.randrange(1, _SEEDS)
        return (first + self._replica() * _REPLICA_STRIDE) % _SEEDS, second

    def _next_seed(self, original: Any, generator: Any, ordered: bool = True) -> Tensor:
        """The generator's state stays the same on all replicas; only what it hands out differs."""
        seed = original(generator, ordered)
        replica = self._replica()
        return (
            seed + tf.constant([0, replica * _REPLICA_STRIDE % _SEEDS], seed.dtype)
            if replica
            else seed
        )

    def _create_variable(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A layer that is built inside a step must still get the same weights on every rank."""
        with self._tracing.having("initial_value", True):
            return original(*args, **kwargs)

    def _trace_dataset_function(
        self, original: Any, wrapper: Any, *args: Any, **kwargs: Any
    ) -> None:
        wrapper.counters = []
        with self._tracing.having("counters", wrapper.counters):
            original(wrapper, *args, **kwargs)
        self._context.variables.leave_to_input(wrapper.counters)
        if self._tracing.counters is not None:
            self._tracing.counters += wrapper.counters

    def _vectorize(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Only a stateful op gives each row of `tf.vectorized_map` numbers of its own."""
        with self._tracing.having("vectorizing", True):
            return original(*args, **kwargs)

    def _set_global_seed(self, original: Any, seed: Any) -> None:
        """TensorFlow's own ops start over at this."""
        original(seed)
        self.counters.restart_seeded()

    def _is_counted(self) -> bool:
        """In a graph that a checkpointed loop runs."""
        is_special = (
            self._tracing.initial_value
            or self._tracing.vectorizing
            or save_context.in_save_context()
        )
        is_saved = (
            self._context.running is not None and self._context.cell.controls.is_in_saved_loop
        )
        return (
            is_saved and not is_special and self._tracing.counters is None and tf.inside_function()
        )

    def _stateful(self, stateless: Any, philox: str, still: float) -> Any:
        def draw(
            original: Any, shape: Any, *args: Any, seed: int = 0, seed2: int = 0, **kwargs: Any
        ) -> Any:
            bounds, dtype = (args, tf.as_dtype(args[0].dtype)) if len(args) == 2 else ((), None)
            dtype = dtype or (args[0] if args else kwargs["dtype"])
            if self._context.is_checking and not self._tracing.initial_value:
                return tf.fill(shape, bounds[0] if bounds else tf.cast(still, dtype))
            if self._is_counted():
                seeds = None if self._tracing.seed_was_ours else (seed, seed2)
                key, counter = self.counters.reserve(seeds, self._replica(), shape)
                ends = dict(zip(("minval", "maxval"), bounds, strict=False)) or {"dtype": dtype}
                return getattr(gen_stateless_random_ops_v2, philox)(shape, key, counter, 1, **ends)
            if self._tracing.counters is None and tf.inside_function():
                self.counters.note_uncounted()
            if self._tracing.counters is None or not self._tracing.seed_was_ours:
                return original(shape, *args, seed=seed, seed2=seed2, **kwargs)
            # A seeded op would start over with each new iterator. A variable goes on counting.
            with tf.init_scope(), tf.device("CPU:0"):
                counter = ResourceVariable(seed2, dtype=tf.int64, trainable=False)
            self._tracing.counters.append(counter)
            count = tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=2**62, T=tf.int64)
            pair = tf.stack([tf.constant(seed, tf.int64), tf.reshape(count, [])])
            return stateless(shape, pair, *bounds, dtype=dtype)

        return draw

    def _stateless(self, still: float) -> Any:
        def draw(original: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(shape, *args, **kwargs)
            if not self._context.is_checking or self._tracing.initial_value:
                return result
            return tf.fill(tf.shape(result), tf.cast(kwargs.get("minval", still), result.dtype))

        return draw


def _in_order(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks share out each batch, so they must all see the same order."""
    if kwargs.get("deterministic") is False:
        kwargs["deterministic"] = None
    return original(*args, **kwargs)
