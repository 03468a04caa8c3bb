"""Keras's losses on part of a batch: uneven parts, masks, weighted means, and whole batches."""

from functools import partial
from typing import Any

import keras
from keras import ops

from nbcluster.keras_compat import Trainer, masking
from nbcluster.keras_compat import loss as loss_module
from nbcluster.trainer.core.overrides import override, override_everywhere
from nbcluster.trainer.keras.separability import runs_along_the_batch
from nbcluster.trainer.keras.splitting.plan import Rule
from nbcluster.trainer.keras.splitting.step import Step, Steps

_MEANS = ("sum_over_batch_size", "mean")


def install(steps: Steps[Any]) -> None:
    override_everywhere(loss_module.reduce_weighted_values, partial(_reduce, steps))
    override(keras.losses.Loss, "__call__", partial(_call_loss, steps))
    override(Trainer, "_aggregate_additional_loss", partial(_additional_loss, steps))


def _reduce(
    steps: Steps[Any],
    original: Any,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    step = steps.splitting_step
    if step is None or reduction in (None, "none"):
        return original(values, sample_weight, mask, reduction, dtype)
    if reduction == "mean_with_sample_weight" and (mask is not None or sample_weight is not None):
        ones = ops.ones_like(values)
        weights = loss_module.apply_mask(sample_weight, mask, dtype or ones.dtype, "sum")
        divisor = ops.sum(weights)
    elif reduction in _MEANS and mask is not None:
        divisor = ops.count_nonzero(mask)
    else:
        # Keras leaves the losses of an empty batch unreduced.
        value = ops.sum(original(values, sample_weight, mask, reduction, dtype))
        return step.convert(value, Rule.SUM if reduction == "sum" else Rule.MEAN, step.plan.default)
    # The divisor depends on the data, so this replica's weight is its part of the divisors' sum.
    value = ops.sum(original(values, sample_weight, mask, reduction, dtype))
    divisor = ops.cast(divisor, "float32")
    (total,) = step.sum_now([step.weighted(divisor, Rule.SUM)])
    part = value * ops.cast(ops.divide_no_nan(divisor, total), value.dtype)
    return step.convert(part, Rule.SUM, step.plan.default)


def loss_name(loss: Any) -> str:
    function = getattr(loss, "fn", None)
    return str(getattr(function, "__name__", type(loss).__name__))


def _call_loss(
    steps: Steps[Any], original: Any, self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    step = steps.splitting_step
    if step is None:
        return original(self, y_true, y_pred, sample_weight)
    slot = step.slot("loss", loss_name(self))
    is_reduced = self.reduction not in (None, "none")
    if step.rule(slot) is Rule.GATHER or (
        is_reduced and runs_along_the_batch(self, (y_true, y_pred))
    ):
        arguments = gather_arguments(step, (y_true, y_pred, sample_weight))
        with steps.inside(None):
            whole = original(self, *arguments)
        value = _as_default(step, whole)
    else:
        value = original(self, y_true, y_pred, sample_weight)
    if step.rank_of(value) == 0:
        step.observe(slot, [value])
    return value


def _as_default(step: Step, whole: Any) -> Any:
    """The whole batch's loss as this replica's term, with the gradient left as it is."""
    held = ops.stop_gradient(whole)
    return step.convert(held, Rule.MEAN, step.plan.default) + (whole - held)


def gather_arguments(step: Step, arguments: Any) -> Any:
    """The same structure with every replica's rows in each tensor, and in its mask."""
    leaves = keras.tree.flatten(arguments)
    batched = {index: leaf for index, leaf in enumerate(leaves) if step.rank_of(leaf)}
    masks = {
        i: mask for i, leaf in batched.items() if (mask := masking.get_keras_mask(leaf)) is not None
    }
    wholes = iter(step.gather([*batched.values(), *masks.values()]) if batched else [])
    for index in batched:
        leaves[index] = next(wholes)
    for index in masks:
        masking.set_keras_mask(leaves[index], next(wholes))
    return keras.tree.pack_sequence_as(arguments, leaves)


def _additional_loss(steps: Steps[Any], original: Any, self: Any, loss: Any) -> Any:
    """A regulariser is the same on every replica; `add_loss` may be a mean or a sum."""
    value = original(self, loss)
    if step := steps.splitting_step:
        slot = step.slot("added loss", "add_loss", [value])
        return step.convert(value, step.rule(slot, Rule.MEAN), step.plan.default)
    return value
