"""Batch normalization on part of a batch: Keras's, and that of PyTorch's modules in a model."""

from functools import partial
from typing import Any

import keras
import torch

from nbcluster.trainer.backends.keras_torch.context import Context
from nbcluster.trainer.backends.keras_torch.step import Step
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras.replicas import OWN_STATISTICS
from nbcluster.trainer.keras.splitting.plan import Rule


def install(context: Context) -> None:
    override(keras.layers.BatchNormalization, "call", partial(_normalize, context))
    override(keras.layers.BatchNormalization, "_moments", partial(_layers_moments, context))
    override(torch.nn.functional, "batch_norm", partial(_batch_norm, context))
    override(torch.nn.SyncBatchNorm, "forward", partial(_synchronized, context))


def _is_synchronized(context: Context) -> bool:
    return context.is_synchronizing or context.cell.spec.sync_batchnorm


def _split_step(context: Context) -> Step | None:
    step = context.step
    return step if step and step.share.copies == 1 else None


def _normalize(
    context: Context, original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """Statistics of each rank's own have their notice, and are not for the split check."""
    is_held = context.is_checking and not _is_synchronized(context)
    return original(layer, inputs, training=False if is_held else training, mask=mask)


def _layers_moments(context: Context, original: Any, layer: Any, inputs: Any, mask: Any) -> Any:
    if (step := _split_step(context)) and _is_synchronized(context):
        weights = None if mask is None else mask.to(inputs.dtype)[..., None]
        axes = tuple(layer._reduction_axes)
        return [moment.squeeze(axes) for moment in _moments(step, inputs, axes, weights)[:2]]
    if step and not torch.compiler.is_compiling():
        context.cell.outbox.notice(OWN_STATISTICS)
    return original(layer, inputs, mask)


def _synchronized(context: Context, original: Any, module: Any, inputs: Any) -> Any:
    """With no process group, it calls `batch_norm`."""
    context.is_synchronizing = True
    try:
        return original(module, inputs)
    finally:
        context.is_synchronizing = False


def _batch_norm(
    context: Context,
    original: Any,
    input: Any,  # noqa: A002
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    step, running = _split_step(context), (running_mean, running_var)
    if training and context.is_checking and not _is_synchronized(context):
        ones = input.new_ones(input.shape[1])
        return original(input, 0 * ones, ones, weight, bias, False, momentum, eps)
    if not training or step is None:
        return original(input, *running, weight, bias, training, momentum, eps)
    if not _is_synchronized(context):
        _level_later(context, step, running)
        return original(input, *running, weight, bias, training, momentum, eps)
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    mean, variance, count = _moments(step, wide, (0, *range(2, input.ndim)), None)
    if running_mean is not None:
        for moving, moment in zip(running, (mean, variance * count / (count - 1)), strict=True):
            moving.lerp_(moment.detach().flatten().to(moving.dtype), momentum)
    result = (wide - mean) * (variance + eps).rsqrt()
    result = result if weight is None else result * weight.view_as(mean)
    return (result if bias is None else result + bias.view_as(mean)).to(input.dtype)


@torch.compiler.disable
def _level_later(context: Context, step: Step, running: tuple[Any, Any]) -> None:
    """Keras does not know of these buffers, so they are averaged in each step."""

    def arrive(means: list[Any]) -> None:
        for buffer, mean in zip(running, means, strict=True):
            # A backward pass that is yet to come would take a counted write for a fault.
            buffer.data.copy_(mean)

    context.cell.outbox.notice(OWN_STATISTICS)
    if running[0] is not None:
        step.bucket.add(running, step.factor(Rule.MEAN), arrive)


class _OverBatch(torch.autograd.Function):
    @staticmethod
    def forward(saved: Any, own: Any, step: Step) -> Any:
        saved.step = step
        return step.sum_now([own])[0].clone()

    @staticmethod
    def backward(saved: Any, upstream: Any) -> Any:
        step = saved.step
        total = _OverBatch.apply(step.weighted(upstream, step.plan.default), step)
        return step.convert(total, Rule.SUM, step.plan.default), None


@torch.compiler.disable
def _moments(step: Step, x: Any, axes: tuple[int, ...], weights: Any) -> tuple[Any, Any, Any]:
    """The whole batch's mean, variance and count. Squares are about the mean, for precision."""

    def total(term: Any) -> Any:
        counted = term if weights is None else torch.where(weights != 0, term * weights, 0)
        return counted.sum(axes, keepdim=True)

    own = total(x)
    ones = x.new_ones(()).expand_as(x)
    count, rough = step.sum_now([total(ones), own])
    count = count + (0 if weights is None else keras.config.epsilon())
    sums = _OverBatch.apply(torch.stack([own, total((x - rough / count).square())]), step)
    return sums[0] / count, sums[1] / count, count
