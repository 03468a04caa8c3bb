"""Keras's losses on part of a batch.

Keras divides a mean loss by the number of replicas. That is wrong for uneven parts, masks and
weighted means, and halves a loss that the cell computes outside any step.
"""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from nbcluster.keras_compat import Trainer, masking
from nbcluster.keras_compat import loss as loss_module
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.plan import Rule
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.core.overrides import override, override_everywhere
from nbcluster.trainer.keras.separability import runs_along_the_batch
from nbcluster.trainer.tf_io.tensors import Tensor

_MEANS = ("sum_over_batch_size", "mean")


def install(context: Context) -> None:
    for name in ("scale_loss_for_distribution", "unscale_loss_for_distribution"):
        override(loss_module, name, lambda original, value: value)
    override_everywhere(loss_module.reduce_weighted_values, partial(_reduce, context))
    override_everywhere(tf.nn.compute_average_loss, partial(_average_loss, context))
    override_everywhere(tf.nn.scale_regularization_loss, partial(_regularization_loss, context))
    override(keras.losses.Loss, "__call__", partial(_call_loss, context))
    override(Trainer, "_aggregate_additional_loss", partial(_additional_loss, context))


def _reduce(
    context: Context,
    original: Any,
    values: Tensor,
    sample_weight: Tensor = None,
    mask: Tensor = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Tensor:
    step = context.splitting_step
    if step is None or reduction in (None, "none"):
        return original(values, sample_weight, mask, reduction, dtype)
    if reduction == "mean_with_sample_weight" and (mask is not None or sample_weight is not None):
        ones = tf.ones_like(values)
        weights = loss_module.apply_mask(sample_weight, mask, dtype or ones.dtype, "sum")
        divisor = tf.reduce_sum(weights)
    elif reduction in _MEANS and mask is not None:
        divisor = tf.math.count_nonzero(mask)
    else:
        # Keras leaves the losses of an empty batch unreduced.
        value = tf.reduce_sum(original(values, sample_weight, mask, reduction, dtype))
        return step.convert(value, Rule.SUM if reduction == "sum" else Rule.MEAN, step.plan.default)
    # The divisor depends on the data, so this replica's weight is its part of the divisors' sum.
    value = tf.reduce_sum(original(values, sample_weight, mask, reduction, dtype))
    divisor = tf.cast(divisor, tf.float32)
    (total,) = step.sum_now([step.weighted(divisor, Rule.SUM)])
    part = value * tf.cast(tf.math.divide_no_nan(divisor, total), value.dtype)
    return step.convert(part, Rule.SUM, step.plan.default)


def loss_name(loss: Any) -> str:
    function = getattr(loss, "fn", None)
    return str(getattr(function, "__name__", type(loss).__name__))


def _call_loss(
    context: Context, original: Any, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    step = context.splitting_step
    if step is None:
        return original(self, y_true, y_pred, sample_weight)
    slot = step.slot("loss", loss_name(self))
    is_reduced = self.reduction not in (None, "none")
    if step.rule(slot) is Rule.GATHER or (
        is_reduced and runs_along_the_batch(self, (y_true, y_pred))
    ):
        arguments = gather_arguments(step, (y_true, y_pred, sample_weight))
        with context.inside(None):
            whole = original(self, *arguments)
        value = _as_default(step, whole)
    else:
        value = original(self, y_true, y_pred, sample_weight)
    if value.shape.rank == 0:
        step.observe(slot, [value])
    return value


def _as_default(step: Step, whole: Tensor) -> Tensor:
    """The whole batch's loss as this replica's term, with the gradient left as it is."""
    held = tf.stop_gradient(whole)
    return step.convert(held, Rule.MEAN, step.plan.default) + (whole - held)


def gather_arguments(step: Step, arguments: Any) -> Any:
    """The same structure with every replica's rows in each tensor, and in its mask."""
    leaves = keras.tree.flatten(arguments)
    batched = {
        index: leaf
        for index, leaf in enumerate(leaves)
        if isinstance(leaf, tf.Tensor) and leaf.shape.rank and leaf.dtype != tf.string
    }
    masks = {
        i: mask for i, leaf in batched.items() if (mask := masking.get_keras_mask(leaf)) is not None
    }
    wholes = iter(step.gather([*batched.values(), *masks.values()]) if batched else [])
    for index in batched:
        leaves[index] = next(wholes)
    for index in masks:
        masking.set_keras_mask(leaves[index], next(wholes))
    return keras.tree.pack_sequence_as(arguments, leaves)


def _additional_loss(context: Context, original: Any, self: Any, loss: Tensor) -> Tensor:
    """A regulariser is the same on every replica; `add_loss` may be a mean or a sum."""
    value = original(self, loss)
    if step := context.splitting_step:
        slot = step.slot("added loss", "add_loss", [value])
        return step.convert(value, step.rule(slot, Rule.MEAN), step.plan.default)
    return value


def _average_loss(
    context: Context,
    original: Any,
    per_example_loss: Tensor,
    sample_weight: Any = None,
    global_batch_size: Any = None,
) -> Tensor:
    """TensorFlow takes the global batch to be the replica's times the number of replicas."""
    if global_batch_size is None:
        global_batch_size = tf.shape(per_example_loss)[0]
        if step := context.splitting_step:
            mean = original(per_example_loss, sample_weight, global_batch_size)
            return step.convert(mean, Rule.MEAN, step.plan.default)
    return original(per_example_loss, sample_weight, global_batch_size)


def _regularization_loss(context: Context, original: Any, regularization_loss: Tensor) -> Tensor:
    value, step = tf.reduce_sum(regularization_loss), context.splitting_step
    return step.convert(value, Rule.MEAN, step.plan.default) if step else value
