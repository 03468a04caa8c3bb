"""TensorFlow's part in metrics on part of a batch."""

from typing import Any

import keras
import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.bucket import Reduced
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.keras.splitting import metrics
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.tf_io.tensors import Tensor


def _result(context: Context, original: Any, metric: Any) -> Any:
    """Note where each result came from, to read it again once the state is complete."""
    result = original()
    if step := context.splitting_step:
        for index, leaf in enumerate(keras.tree.flatten(result)):

            def read_again(index: int = index) -> Tensor:
                return keras.tree.flatten(original())[index]

            step.results.setdefault(id(leaf), (leaf, read_again, metric))
    return result


def _reset_state(context: Context, original: Any, metric: Any) -> Any:
    """The step's changes so far are void, and its results can no longer be read again."""
    if step := context.splitting_step:
        step.results = {key: each for key, each in step.results.items() if each[2] is not metric}
        if step.is_at_top_level:
            step.metrics.pop(id(metric), None)
        elif not step.plan.whole:
            context.cell.outbox.notice(
                "The step resets a metric inside a branch or loop, so its value may differ from "
                "one machine's. Reset it in a callback."
            )
    return original()


def load_metrics(step: Step) -> None:
    """Take this replica's changes back out of the metrics, to add everyone's on arrival."""
    for metric, earlier in step.metrics.values():
        if earlier is None:
            continue
        for index, variable in enumerate(metric.variables):
            # A metric may build its variables, as zeros, in its first update.
            before = earlier[index] if index < len(earlier) else tf.zeros_like(variable.value)
            change = tf.cast(variable.value - before, _float_for(before))
            handle = step.bucket.add(step.weighted(change, Rule.SUM))
            variable.assign(before)

            def add(reduced: Reduced, variable: Any = variable, handle: Any = handle) -> None:
                change = handle(reduced)
                is_float = variable.value.dtype.is_floating
                variable.assign_add(
                    tf.cast(change if is_float else tf.round(change), variable.dtype)
                )

            step.after_reduce.append(add)


def _float_for(value: Tensor) -> Any:
    return value.dtype if value.dtype.is_floating else tf.float32


def install(context: Context) -> None:
    metrics.install(context, {"result": _result, "reset_state": _reset_state})
