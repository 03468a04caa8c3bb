"""Keras's optimizers on part of a batch.

Keras sums gradients only after it has clipped, accumulated and checked them for overflow, each
replica by itself. Here the sum comes first, and the optimizer then runs as in one process.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.autograph.impl.api import autograph_artifact

from nbcluster.keras_compat import BaseOptimizer, keep_optimizers_off_the_strategy
from nbcluster.trainer.backends.tensorflow.bucket import Bucket, Handle, Reduced, place_rows
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras import overlap
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.tf_io.tensors import Tensor

# Indices travel as two digits in this base, since float32 buffers only 24 bits.
_INDEX_BASE = 2**12


def install(context: Context) -> None:
    def get_attribute(optimizer: Any, name: str) -> Any:
        """At look-up, because subclasses such as LossScaleOptimizer have their own `apply`."""
        found = object.__getattribute__(optimizer, name)
        if name != "apply" or (step := context.step) is None:
            return found

        def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
            variables = None if trainable_variables is None else list(trainable_variables)
            _apply(context, step, optimizer, found, list(grads), variables)

        return autograph_artifact(apply)

    def scale_loss(original: Any, optimizer: Any, loss: Tensor) -> Tensor:
        """An overflow, which is normal at first, would leave the split check nothing to compare."""
        return loss if context.is_checking else original(optimizer, loss)

    BaseOptimizer.__getattribute__ = get_attribute
    keep_optimizers_off_the_strategy()
    scaling = keras.optimizers.LossScaleOptimizer
    scaling._tf_apply = scaling._common_apply
    override(scaling, "scale_loss", scale_loss)


def _apply(
    context: Context,
    step: Step,
    optimizer: Any,
    apply: Callable[..., None],
    gradients: list[Any],
    variables: Any,
) -> None:
    if variables and not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True
    slot = step.slot("gradient", optimizer.name, [g for g in gradients if g is not None])
    rule = step.rule(slot)
    gradients = [_dense_if_needed(step, optimizer, gradient) for gradient in gradients]
    if context.is_checking:
        return

    def finish(summed: list[Any]) -> None:
        with context.inside(None):
            apply(summed, variables)

    spec = context.cell.spec
    if step.gang.replicas == 1 and not step.defers_gradients:
        finish(gradients)
    elif spec.sync_every > 1 and step.plan.default is Rule.MEAN:
        finish([_map_values(g, lambda v: step.convert(v, rule, Rule.MEAN)) for g in gradients])
    else:
        bucket = step.bucket if step.defers_gradients else Bucket()
        wire = tf.float16 if spec.compress else None
        shapes = [list(variable.shape) for variable in variables or optimizer._trainable_variables]
        each = zip(gradients, shapes, _early_buffers(step, gradients, shapes), strict=True)
        handles = [_load(step, bucket, g, shape, early, rule, wire) for g, shape, early in each]

        def arrive(reduced: Reduced) -> None:
            finish([handle(reduced) for handle in handles])

        if step.defers_gradients:
            step.after_reduce.append(arrive)
        else:
            arrive(step.send(bucket))


def _early_buffers(step: Step, gradients: list[Any], shapes: list[list[int]]) -> list[int | None]:
    if not step.gang.overlaps or step.in_xla or tf.executing_eagerly():
        return [None] * len(shapes)
    is_dense = (isinstance(gradient, tf.Tensor) for gradient in gradients)
    sizes = [math.prod(shape) * dense for shape, dense in zip(shapes, is_dense, strict=True)]
    return overlap.early_groups(sizes, step.gang.ranks)


def _map_values(gradient: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return None if gradient is None else function(tf.convert_to_tensor(gradient))


def _dense_if_needed(step: Step, optimizer: Any, gradient: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rule = step.rule(step.slot("rows", optimizer.name, [gradient]))
    return tf.convert_to_tensor(gradient) if rule is Rule.DENSE else gradient


def _load(
    step: Step,
    bucket: Bucket,
    gradient: Any,
    shape: list[int],
    early: int | None,
    rule: Rule,
    wire: Any,
) -> Handle:
    if gradient is None:
        return lambda reduced: None
    gradient = _map_values(gradient, lambda values: step.weighted(values, rule))
    if not isinstance(gradient, tf.IndexedSlices):
        return bucket.add(tf.reshape(gradient, shape), wire, early)

    # It stays sparse, rows repeated and all: optimizers square and clip it row by row.
    values, index_dtype = gradient.values, gradient.indices.dtype
    digits = tf.stack([gradient.indices // _INDEX_BASE, gradient.indices % _INDEX_BASE], 1)
    digits = tf.cast(digits, tf.float32)
    if step.plan.whole:
        digits /= step.gang.replicas
    else:
        start, total = _place_among_replicas(step, tf.shape(values)[0])
        values = place_rows(values, start, total)
        digits = place_rows(step.weighted(digits, Rule.SUM), start, total)
    handles = bucket.add(values, wire), bucket.add(digits)

    def unload(reduced: Reduced) -> Any:
        values, digits = (handle(reduced) for handle in handles)
        high, low = tf.unstack(tf.cast(tf.round(digits), index_dtype), num=2, axis=1)
        values = tf.ensure_shape(values, [None, *shape[1:]])
        return tf.IndexedSlices(values, high * _INDEX_BASE + low, tf.constant(shape))

    return unload


def _place_among_replicas(step: Step, rows: Tensor) -> tuple[Tensor, Tensor]:
    if step.plan.is_plain:
        per_sample = rows // step.share.rows
        return step.share.start * per_sample, step.share.total * per_sample
    starts, totals = step.places(rows[None])
    return starts[0], totals[0]
