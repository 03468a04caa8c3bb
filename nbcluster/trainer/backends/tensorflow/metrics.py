"""Keras's metrics on part of a batch.

Between steps every replica holds each metric's state for the whole run, so reading one needs no
collective. A step's changes to that state ride in the step's collective.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.autograph.impl.api import autograph_artifact

from nbcluster.trainer.backends.tensorflow.bucket import Reduced
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.losses import gather_arguments
from nbcluster.trainer.backends.tensorflow.plan import Rule
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.keras.separability import metric_adds_up
from nbcluster.trainer.tf_io.tensors import Tensor


def _update_state(context: Context, original: Any, metric: Any, *args: Any, **kwargs: Any) -> Any:
    step = context.splitting_step
    if step is None or type(metric).__name__ in ("CompileMetrics", "MetricsList"):
        return original(*args, **kwargs)
    if not metric_adds_up(metric, args[:2] or kwargs):
        # It may take a maximum, or a score of the whole batch: give it the whole batch.
        args, kwargs = _whole_scalars(step, metric, gather_arguments(step, (args, kwargs)))
        step.metrics.setdefault(id(metric), (metric, None))
    else:
        if id(metric) not in step.metrics:
            with step.at_top_level():
                step.metrics[id(metric)] = (
                    metric,
                    [tf.identity(v.value) for v in metric.variables],
                )
        if type(metric) in (keras.metrics.Mean, keras.metrics.Sum):
            args, kwargs = _scalar_term(step, metric, *args, **kwargs), {}
    with context.inside(None):
        return original(*args, **kwargs)


def _scalar_term(
    step: Step, metric: Any, values: Any, sample_weight: Any = None
) -> tuple[Any, Any]:
    """A scalar stands for this replica's rows, but one process would add it once per batch."""
    values = tf.cast(values, metric.dtype)
    if values.shape.rank != 0:
        return values, sample_weight
    rule = step.rule(step.slot("metric", metric.name, [values]))
    if isinstance(metric, keras.metrics.Sum):
        return step.convert(values, rule, Rule.SUM), sample_weight
    if sample_weight is None:
        sample_weight = step.convert(tf.ones_like(values), Rule.MEAN, Rule.SUM)
    return step.convert(values, rule, Rule.MEAN), sample_weight


def _whole_scalars(step: Step, metric: Any, arguments: Any) -> Any:
    def whole(leaf: Any) -> Any:
        if not (isinstance(leaf, tf.Tensor) and leaf.shape.rank == 0 and leaf.dtype.is_floating):
            return leaf
        rule = step.rule(step.slot("metric", metric.name, [leaf]))
        return step.sum_now([step.weighted(leaf, rule)])[0]

    return keras.tree.map_structure(whole, arguments)


def _result(context: Context, original: Any, metric: Any) -> Any:
    """Note where each result came from, to read it again once the state is complete."""
    result = original()
    if step := context.splitting_step:
        for index, leaf in enumerate(keras.tree.flatten(result)):

            def read_again(index: int = index) -> Tensor:
                return keras.tree.flatten(original())[index]

            step.results.setdefault(id(leaf), (leaf, read_again))
    return result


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


_HOOKS: dict[str, Callable[..., Any]] = {"update_state": _update_state, "result": _result}


def install(context: Context) -> None:
    """Every subclass defines these two methods itself, and the user's classes must stay as they
    are, since they travel back. So the hooks go on at look-up, and only inside a step."""

    def get_attribute(metric: Any, name: str) -> Any:
        found = object.__getattribute__(metric, name)
        if name in _HOOKS and context.splitting_step:
            return autograph_artifact(functools.partial(_HOOKS[name], context, found, metric))
        return found

    keras.metrics.Metric.__getattribute__ = get_attribute
