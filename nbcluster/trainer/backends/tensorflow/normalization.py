"""Batch normalization on part of a batch."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from nbcluster.keras_compat import of_backend
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras.replicas import OWN_STATISTICS
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.tf_io.tensors import Tensor

_nn = of_backend("ops.nn")


def install(context: Context) -> None:
    override(_nn, "_compute_moments_sync", partial(_synchronized_moments, context))
    override(keras.layers.BatchNormalization, "_moments", partial(_layers_moments, context))
    override(keras.layers.BatchNormalization, "call", partial(_normalize, context))


def _is_synchronized(context: Context, layer: Any) -> bool:
    return bool(layer.synchronized or context.cell.spec.sync_batchnorm)


def _normalize(
    context: Context, original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Statistics of each replica's own have their notice, and are not for the split check."""
    is_held = context.is_checking and not _is_synchronized(context, layer)
    return original(layer, inputs, training=False if is_held else training, mask=mask)


def _layers_moments(context: Context, original: Any, layer: Any, inputs: Tensor, mask: Any) -> Any:
    step = context.splitting_step
    if step is None or step.plan.whole:
        return original(layer, inputs, mask)
    if _is_synchronized(context, layer):
        weights = None if mask is None else tf.cast(mask, inputs.dtype)[..., None]
        return _moments(step, inputs, layer._reduction_axes, weights, keepdims=False)
    context.cell.outbox.notice(OWN_STATISTICS)
    return original(layer, inputs, mask)


def _synchronized_moments(
    context: Context, original: Any, x: Tensor, axes: Any, keepdims: bool
) -> Any:
    if (step := context.splitting_step) and not step.plan.whole:
        return _moments(step, x, axes, None, keepdims=keepdims)
    return _nn._compute_moments(x, axes, keepdims)


def _moments(step: Step, x: Tensor, axes: Any, weights: Any, *, keepdims: bool) -> Any:
    """The whole batch's mean and variance. Squares are taken about the mean, to keep precision."""

    @tf.custom_gradient
    def over_batch(own: Tensor) -> Any:
        def gradient(upstream: Tensor) -> Tensor:
            (total,) = step.sum_now([step.weighted(upstream, step.plan.default)])
            return step.convert(total, Rule.SUM, step.plan.default)

        return step.sum_now([step.weighted(own, Rule.SUM)])[0], gradient

    def sums(*terms: Tensor) -> Tensor:
        counted = (t if weights is None else tf.math.multiply_no_nan(t, weights) for t in terms)
        return tf.stack([tf.reduce_sum(term, axes, keepdims=True) for term in counted])

    count, total = tf.unstack(step.sum_now([step.weighted(sums(tf.ones_like(x), x), Rule.SUM)])[0])
    count += 0 if weights is None else keras.config.epsilon()
    moments = over_batch(sums(x, tf.square(x - total / count))) / count
    return [moment if keepdims else tf.squeeze(moment, axes) for moment in tf.unstack(moments)]
