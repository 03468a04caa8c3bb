"""TensorFlow's part in metrics on part of a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from nbcluster.trainer.backends.tensorflow.bucket import Bucket, Reduced
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.step import Result, Step
from nbcluster.trainer.keras.splitting import metrics
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.tf_io.tensors import Tensor


def install(context: Context) -> None:
    hooks = {"result": _result, "update_state": _update_state, "reset_state": _reset_state}
    metrics.install(context, hooks)


def _result(context: Context, original: Any, metric: Any) -> Any:
    """Note where each result came from, to read it again once the state is complete."""
    result = original()
    if step := context.splitting_step:
        for index, leaf in enumerate(keras.tree.flatten(result)):

            def read_again(index: int = index) -> Tensor:
                return keras.tree.flatten(original())[index]

            step.results.setdefault(id(leaf), Result(leaf, metric, read_again))
    return result


def _update_state(context: Context, original: Any, metric: Any, *args: Any, **kwargs: Any) -> Any:
    if (step := context.splitting_step) and step.is_at_top_level:
        _settle_results(step, metric)
    return metrics.update_state(context, original, metric, *args, **kwargs)


def _reset_state(context: Context, original: Any, metric: Any) -> Any:
    if (step := context.splitting_step) and step.is_at_top_level:
        _settle_results(step, metric)
        # The step's changes so far are void.
        step.metrics.pop(id(metric), None)
    elif step:
        context.cell.outbox.notice(
            "The step resets a metric inside a branch or loop, so its value may differ from one "
            "machine's. Reset it in a callback."
        )
    return original()


def _settle_results(step: Step, metric: Any) -> None:
    """The metric is about to change, so its results so far cannot wait for the step's end."""
    results = [each for each in step.results.values() if each.metric is metric]
    if not results:
        return
    if (earlier := step.metrics.get(id(metric), (metric, None))[1]) is not None:
        actions = _load(step, bucket := Bucket(), metric, earlier)
        reduced = step.send(bucket)
        for action in actions:
            action(reduced)
        del step.metrics[id(metric)]
    for leaf, _, read_again in results:
        step.settled[id(leaf)] = leaf, tf.identity(read_again())
        step.results.pop(id(leaf), None)


def load_metrics(step: Step) -> None:
    for metric, earlier in step.metrics.values():
        if earlier is not None:
            step.after_reduce += _load(step, step.bucket, metric, earlier)


def _load(
    step: Step, bucket: Bucket, metric: Any, earlier: list[Tensor]
) -> list[Callable[[Reduced], object]]:
    """Take this replica's changes back out of the metric, to add everyone's on arrival."""
    actions: list[Callable[[Reduced], object]] = []
    for index, variable in enumerate(metric.variables):
        # A metric may build its variables, as zeros, in its first update.
        before = earlier[index] if index < len(earlier) else tf.zeros_like(variable.value)
        change = tf.cast(variable.value - before, _float_for(before))
        actions.append(partial(_add, variable, bucket.add(step.weighted(change, Rule.SUM))))
        variable.assign(before)
    return actions


def _add(variable: Any, handle: Callable[[Reduced], Tensor], reduced: Reduced) -> None:
    change = handle(reduced)
    is_float = variable.value.dtype.is_floating
    variable.assign_add(tf.cast(change if is_float else tf.round(change), variable.dtype))


def _float_for(value: Tensor) -> Any:
    return value.dtype if value.dtype.is_floating else tf.float32
