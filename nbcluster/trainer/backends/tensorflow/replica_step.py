"""A whole step on one replica: the step function, the collective, and what follows it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from nbcluster.trainer.backends.tensorflow.bucket import Buffers, Handle, Reduced
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.metrics import load_metrics
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.tf_io.tensors import Tensor


class KerasStep:
    """In two halves, with the collective between them, so that XLA can compile each."""

    step: Step

    def __init__(
        self, context: Context, function: Callable[[Any], Any], make_step: Callable[[Tensor], Step]
    ) -> None:
        self._context, self._function = context, function
        self._make_step = make_step
        self._logs: Any = None
        self._handles: list[Handle] = []

    def before(self, data: Any, header: Tensor, *, in_xla: bool = False) -> tuple[Buffers, Any]:
        """`header` is the replica's share, then rank 0's flags: a control waits; a check is due."""
        self.step = step = self._make_step(header)
        step.in_xla = in_xla
        with self._context.inside(step):
            logs = self._function(data)
        step.in_xla = False
        load_metrics(step)
        self._logs = keras.tree.map_structure(lambda leaf: None, logs)
        self._handles = [
            _load_log(step, "/".join(map(str, path)), leaf)
            for path, leaf in keras.tree.flatten_with_path(logs)
        ]
        self._flags = step.bucket.add(tf.cast(header[-2:], tf.float32))
        return step.bucket.flatten()

    def after(self, buffers: Buffers, layout: Any) -> tuple[Any, Tensor]:
        reduced = self.step.bucket.unflatten(buffers, layout)
        for action in self.step.after_reduce:
            action(reduced)
        logs = [handle(reduced) for handle in self._handles]
        return keras.tree.pack_sequence_as(self._logs, logs), self._flags(reduced)

    def run(self, data: Any, header: Tensor) -> tuple[Any, Tensor]:
        buffers, layout = self.before(data, header)
        return self.after(self.step.exchange(buffers), layout)


def _load_log(step: Step, name: str, value: Any) -> Handle:
    if id(value) in step.results:
        read_again = step.results[id(value)].read_again
        return lambda reduced: tf.convert_to_tensor(read_again())
    if id(value) in step.settled:
        # It is the same everywhere, but only the bucket reaches a second half that XLA compiles.
        whole = tf.cast(step.settled[id(value)][1], tf.float32)
        return step.bucket.add(step.weighted(whole, Rule.MEAN))
    if value is None or isinstance(value, str | int | float):
        return lambda reduced: value
    value = tf.convert_to_tensor(value)
    if not value.dtype.is_numeric and value.dtype != tf.bool:
        return lambda reduced: value
    value = value if value.dtype.is_floating else tf.cast(value, tf.float32)
    if value.shape.rank and step.gang.replicas > 1:
        # Per-sample values, say. They differ in length between replicas; Keras shows their mean.
        value = tf.reduce_mean(value)
    return step.bucket.add(step.weighted(value, step.rule(step.slot("log", name, [value]))))


def own_step(context: Context, step: Step, function: Callable[[], Any]) -> Any:
    """For `strategy.run`, whose return values stay per replica, as TensorFlow has it."""
    with context.inside(step):
        result = function()
    load_metrics(step)
    if step.after_reduce:
        reduced: Reduced = step.send(step.bucket)
        for action in step.after_reduce:
            action(reduced)
    return result


def install(context: Context) -> None:
    override(Function, "__call__", partial(_inline, context))


def _inline(context: Context, original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A `tf.function` inside a step is traced with the step: a cached trace would skip our
    overrides, and belong to another step's share of the batch."""
    if context.step is None or type(self) is not Function:
        return original(self, *args, **kwargs)
    function = self.python_function
    if str(getattr(function, "__module__", "")).startswith(("tensorflow.", "keras.")):
        return original(self, *args, **kwargs)
    if self._autograph and not tf.executing_eagerly():
        function = autograph.tf_convert(function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
    return function(*args, **kwargs)
