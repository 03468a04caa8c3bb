"""Outside a step all ranks draw the same numbers; inside one, replicas draw different ones."""

from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context as eager
from tensorflow.python.ops import gen_stateless_random_ops_v2
from tensorflow.python.ops.parallel_for import control_flow_ops as parallel_for
from tensorflow.python.saved_model import save_context

from nbcluster.keras_compat import GLOBAL_SEED_GENERATOR, global_state, seed_generator
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.stateless_rng import Counters
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.core.seeds import TorchSeed, seed_python
from nbcluster.trainer.tf_io.seeds import SEEDS, Seeds, bounds_and_dtype
from nbcluster.trainer.tf_io.tensors import Tensor, copies

_REPLICA_STRIDE = 15_485_863
# Held still, a uniform draw is high enough for dropout to keep every unit.
_UNIFORM, _NORMAL = 0.9375, 0.5
# For each stateful op: its Philox op, and its value when held still.
_OPS = {
    "random_uniform": ("stateless_random_uniform_v2", _UNIFORM),
    "random_uniform_int": ("stateless_random_uniform_int_v2", 0),
    "random_standard_normal": ("stateless_random_normal_v2", _NORMAL),
    "truncated_normal": ("stateless_truncated_normal_v2", _NORMAL),
}


class Randomness(Seeds):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, self.counters = context, Counters()
        self.torch = TorchSeed()

    def install(self) -> None:
        super().install()
        override(keras.random.SeedGenerator, "next", self._next_seed)
        override(type(tf.Variable), "__call__", self._create_variable)
        override(parallel_for, "_pfor_impl", self._vectorize)
        override(eager, "set_global_seed", self._set_global_seed)
        for philox, still in _OPS.values():
            override(gen_stateless_random_ops_v2, philox, self._stateless(still))

    def seed(self, seed: int) -> None:
        seed_python(seed)
        super().seed(seed)
        self.torch.seed(seed)
        self.counters.reset(seed)

    def save(self) -> Any:
        generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
        position = generator and [copies(generator.state)[0].numpy()]
        return *super().save(), position, self.counters.save()

    def load(self, saved: Any) -> None:
        *streams, generator, counts = saved
        super().load(streams)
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
        first, second = super()._get_seed(original, op_seed)
        return (first + self._replica() * _REPLICA_STRIDE) % SEEDS, second

    def _next_seed(self, original: Any, generator: Any, ordered: bool = True) -> Tensor:
        """The generator's state stays the same on all replicas; only what it hands out differs."""
        seed = original(generator, ordered)
        replica = self._replica()
        return (
            seed + tf.constant([0, replica * _REPLICA_STRIDE % SEEDS], seed.dtype)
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
        super()._trace_dataset_function(original, wrapper, *args, **kwargs)
        self._context.variables.leave_to_input(wrapper.counters)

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

    def _draw(self, op: str, original: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
        (philox, still), (bounds, dtype) = _OPS[op], bounds_and_dtype(args, kwargs)
        if self._context.is_checking and not self._tracing.initial_value:
            return tf.fill(shape, bounds[0] if bounds else tf.cast(still, dtype))
        if self._is_counted():
            given = kwargs.get("seed", 0), kwargs.get("seed2", 0)
            seeds = None if self._tracing.seed_was_ours else given
            key, counter = self.counters.reserve(seeds, self._replica(), shape)
            ends = dict(zip(("minval", "maxval"), bounds, strict=False)) or {"dtype": dtype}
            return getattr(gen_stateless_random_ops_v2, philox)(shape, key, counter, 1, **ends)
        if self._tracing.counters is None and tf.inside_function():
            self.counters.note_uncounted()
        return super()._draw(op, original, shape, *args, **kwargs)

    def _stateless(self, still: float) -> Any:
        def draw(original: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(shape, *args, **kwargs)
            if not self._context.is_checking or self._tracing.initial_value:
                return result
            return tf.fill(tf.shape(result), tf.cast(kwargs.get("minval", still), result.dtype))

        return draw
