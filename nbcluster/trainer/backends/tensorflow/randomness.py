"""Outside a step all ranks draw the same numbers; inside one, replicas draw different ones.

Setting TensorFlow's global seed would change the numbers of ops that have a seed of their own,
and repeat a dataset's random augmentation every epoch. So only unseeded ops are given seeds.
"""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import (
    GLOBAL_SEED_GENERATOR,
    SeedGenerator,
    global_seed_generator,
)
from tensorflow.python.data.ops import dataset_ops, structured_function
from tensorflow.python.eager import context as eager
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model import save_context

from nbcluster.trainer.backends.tensorflow import stateless_rng
from nbcluster.trainer.backends.tensorflow.context import current
from nbcluster.trainer.backends.tensorflow.gang import Tensor
from nbcluster.trainer.backends.tensorflow.patching import overrides, replace
from nbcluster.trainer.backends.tensorflow.variables import copies
from nbcluster.trainer.core.seeds import seed_python

_SEEDS = 2**31 - 1
_REPLICA_STRIDE = 15_485_863
# Not the global generator: drawing from that would shift the seeds of later layers.
_stream = random.Random()
# For graphs, which a pass that skips to a checkpoint traces at other moments.
_graph_stream = random.Random()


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


_tracing = _Tracing()


def seed_everything(seed: int) -> None:
    seed_python(seed)
    tf.random.set_seed(None)
    _stream.seed(f"tensorflow {seed}")
    _graph_stream.seed(f"graphs {seed}")
    stateless_rng.reset(seed)


def save() -> Any:
    generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    operations = getattr(eager.context(), "_rng", None)
    return (
        _stream.getstate(),
        operations and operations.getstate(),
        generator and [copies(generator.state)[0].numpy()],
        stateless_rng.save(),
    )


def load(saved: Any) -> None:
    stream, operations, generator, counts = saved
    _stream.setstate(stream)
    if operations:
        eager.context()._rng.setstate(operations)
    if generator:
        global_seed_generator().state.assign(generator[0])
    stateless_rng.load(counts)


def shuffle_seed(iterations: int) -> int:
    """Follows `keras.utils.set_random_seed`, and differs when training goes on in another `fit`."""
    return hash((random.getstate()[1], iterations)) % 2**63


def _replica() -> int:
    step = current.thread.step
    if step is None or step.plan.whole or _tracing.initial_value:
        return 0
    return step.gang.first_replica + step.gang.local_replica()


@overrides(random_seed, "get_seed")
def _get_seed(original: Any, op_seed: Any) -> tuple[Any, Any]:
    first, second = original(op_seed)
    _tracing.seed_was_ours = first is None
    if first is None:
        is_graph = not tf.executing_eagerly() and _tracing.counters is None
        stream = _graph_stream if is_graph and not _tracing.initial_value else _stream
        first, second = stream.randrange(1, _SEEDS), stream.randrange(1, _SEEDS)
    return (first + _replica() * _REPLICA_STRIDE) % _SEEDS, second


@overrides(SeedGenerator, "next")
def _next_seed(original: Any, self: Any, ordered: bool = True) -> Tensor:
    """The generator's state stays the same on all replicas; only what it hands out differs."""
    seed = original(self, ordered)
    replica = _replica()
    return (
        seed + tf.constant([0, replica * _REPLICA_STRIDE % _SEEDS], seed.dtype) if replica else seed
    )


@overrides(type(tf.Variable), "__call__")
def _create_variable(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer that is built inside a step must still get the same weights on every rank."""
    with _tracing.having("initial_value", True):
        return original(*args, **kwargs)


@overrides(structured_function.StructuredFunctionWrapper, "__init__")
def _trace_dataset_function(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapper.counters = []
    with _tracing.having("counters", wrapper.counters):
        original(wrapper, *args, **kwargs)
    if _tracing.counters is not None:
        _tracing.counters += wrapper.counters


@overrides(parallel_for, "_pfor_impl")
def _vectorize(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Only a stateful op gives each row of `tf.vectorized_map` numbers of its own."""
    with _tracing.having("vectorizing", True):
        return original(*args, **kwargs)


@overrides(eager, "set_global_seed")
def _set_global_seed(original: Any, seed: Any) -> None:
    """TensorFlow's own ops start over at this."""
    original(seed)
    stateless_rng.restart_seeded()


def _is_counted() -> bool:
    """In a graph that a checkpointed loop runs."""
    is_special = _tracing.initial_value or _tracing.vectorizing or save_context.in_save_context()
    is_saved = current.cell is not None and current.cell.controls.is_in_saved_loop
    return is_saved and not is_special and _tracing.counters is None and tf.inside_function()


def _stateful(stateless: Any, philox: str, still: float) -> Any:
    def draw(
        original: Any, shape: Any, *args: Any, seed: int = 0, seed2: int = 0, **kwargs: Any
    ) -> Any:
        bounds, dtype = (args, tf.as_dtype(args[0].dtype)) if len(args) == 2 else ((), None)
        dtype = dtype or (args[0] if args else kwargs["dtype"])
        if current.probing and not _tracing.initial_value:
            return tf.fill(shape, bounds[0] if bounds else tf.cast(still, dtype))
        if _is_counted():
            seeds = None if _tracing.seed_was_ours else (seed, seed2)
            key, counter = stateless_rng.reserve(seeds, _replica(), shape)
            ends = dict(zip(("minval", "maxval"), bounds, strict=False)) or {"dtype": dtype}
            return getattr(gen_stateless_random_ops_v2, philox)(shape, key, counter, 1, **ends)
        if _tracing.counters is None and tf.inside_function():
            stateless_rng.note_uncounted()
        if _tracing.counters is None or not _tracing.seed_was_ours:
            return original(shape, *args, seed=seed, seed2=seed2, **kwargs)
        # A seeded op would start over with each new iterator. A variable goes on counting.
        with tf.init_scope(), tf.device("CPU:0"):
            counter = ResourceVariable(seed2, dtype=tf.int64, trainable=False)
        _tracing.counters.append(counter)
        count = tf.raw_ops.ResourceCountUpTo(resource=counter.handle, limit=2**62, T=tf.int64)
        pair = tf.stack([tf.constant(seed, tf.int64), tf.reshape(count, [])])
        return stateless(shape, pair, *bounds, dtype=dtype)

    return draw


def _stateless(still: float) -> Any:
    def draw(original: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(shape, *args, **kwargs)
        if not current.probing or _tracing.initial_value:
            return result
        return tf.fill(tf.shape(result), tf.cast(kwargs.get("minval", still), result.dtype))

    return draw


# Held still, a uniform draw is high enough for dropout to keep every unit.
_UNIFORM, _NORMAL = 0.9375, 0.5
_PHILOX = {
    "random_uniform": "stateless_random_uniform_v2",
    "random_uniform_int": "stateless_random_uniform_int_v2",
    "random_standard_normal": "stateless_random_normal_v2",
    "truncated_normal": "stateless_truncated_normal_v2",
}
for _name, _function, _still in (
    ("random_uniform", tf.random.stateless_uniform, _UNIFORM),
    ("random_uniform_int", tf.random.stateless_uniform, 0),
    ("random_standard_normal", tf.random.stateless_normal, _NORMAL),
    ("truncated_normal", tf.random.stateless_truncated_normal, _NORMAL),
):
    replace(gen_random_ops, _name, _stateful(_function, _PHILOX[_name], _still))
for _name, _still in (
    ("stateless_random_uniform_v2", _UNIFORM),
    ("stateless_random_uniform_int_v2", 0),
    ("stateless_random_normal_v2", _NORMAL),
    ("stateless_truncated_normal_v2", _NORMAL),
):
    replace(gen_stateless_random_ops_v2, _name, _stateless(_still))


@overrides(dataset_ops.DatasetV2, "map", "interleave", "batch")
def _in_order(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks share out each batch, so they must all see the same order."""
    if kwargs.get("deterministic") is False:
        kwargs["deterministic"] = None
    return original(*args, **kwargs)
