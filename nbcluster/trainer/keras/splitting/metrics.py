"""Keras's metrics on part of a batch.

Between steps every replica holds each metric's state for the whole run, so reading one needs no
collective. A step's changes to that state ride in the step's collective.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import keras
from keras import ops

from nbcluster.trainer.core.overrides import called_as_it_is
from nbcluster.trainer.keras.separability import metric_adds_up
from nbcluster.trainer.keras.splitting.losses import gather_arguments
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.keras.splitting.step import Step, Steps


def install(steps: Steps[Any], hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Every subclass defines these methods itself, and the user's classes must stay as they are,
    since they travel back. So the hooks go on at look-up, and only inside a step."""
    hooks = {"update_state": update_state, **hooks}

    def get_attribute(metric: Any, name: str) -> Any:
        found = object.__getattribute__(metric, name)
        if name in hooks and steps.splitting_step:
            return called_as_it_is(partial(hooks[name], steps, found, metric))
        return found

    keras.metrics.Metric.__getattribute__ = get_attribute


def update_state(steps: Steps[Any], original: Any, metric: Any, *args: Any, **kwargs: Any) -> Any:
    step = steps.splitting_step
    if step is None or type(metric).__name__ in ("CompileMetrics", "MetricsList"):
        return original(*args, **kwargs)
    if not metric_adds_up(metric, args[:2] or kwargs):
        # It may take a maximum, or a score of the whole batch: give it the whole batch.
        args, kwargs = _whole_scalars(step, metric, gather_arguments(step, (args, kwargs)))
        step.metrics.setdefault(id(metric), (metric, None))
    else:
        if id(metric) not in step.metrics:
            step.metrics[id(metric)] = metric, step.values_of(metric.variables)
        if type(metric) in (keras.metrics.Mean, keras.metrics.Sum):
            args, kwargs = _scalar_term(step, metric, *args, **kwargs), {}
    with steps.inside(None):
        return original(*args, **kwargs)


def _scalar_term(
    step: Step, metric: Any, values: Any, sample_weight: Any = None
) -> tuple[Any, Any]:
    """A scalar stands for this replica's rows, but one process would add it once per batch."""
    values = ops.cast(values, metric.dtype)
    if step.rank_of(values) != 0:
        return values, sample_weight
    rule = step.rule(step.slot("metric", metric.name, [values]))
    if isinstance(metric, keras.metrics.Sum):
        return step.convert(values, rule, Rule.SUM), sample_weight
    if sample_weight is None:
        sample_weight = step.convert(ops.ones_like(values), Rule.MEAN, Rule.SUM)
    return step.convert(values, rule, Rule.MEAN), sample_weight


def _whole_scalars(step: Step, metric: Any, arguments: Any) -> Any:
    def whole(leaf: Any) -> Any:
        if step.rank_of(leaf) != 0 or not keras.backend.is_float_dtype(leaf.dtype):
            return leaf
        rule = step.rule(step.slot("metric", metric.name, [leaf]))
        return step.sum_now([step.weighted(leaf, rule)])[0]

    return keras.tree.map_structure(whole, arguments)
