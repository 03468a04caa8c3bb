"""Summing gradients over the ranks.

In a step of the user's, each backward pass gives the whole batch's gradients, as under DDP. So
whatever the step then does with them, such as clipping or a `torch.optim` step, is as in one
process. Keras's own step only applies them, which waits for the step's one collective.
"""

import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbcluster.keras_compat import BaseOptimizer
from nbcluster.trainer.backends.keras_torch.bucket import Bucket
from nbcluster.trainer.backends.keras_torch.context import Context
from nbcluster.trainer.backends.keras_torch.step import Step
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.core.tracebacks import is_the_users
from nbcluster.trainer.keras.separability import is_default
from nbcluster.trainer.keras.splitting.plan import Rule, Slot
from nbcluster.trainer.keras.splitting.verdict import UnsplittableError

# A `GradScaler` that is switched off, for the same reason as `scale_loss`.
_UNSCALED: dict[str, Callable[..., Any]] = {
    "scale": lambda outputs: outputs,
    "unscale_": lambda optimizer: None,
    "step": lambda optimizer, *args, **kwargs: optimizer.step(*args, **kwargs),
    "update": lambda *args, **kwargs: None,
}


def install(context: Context) -> None:
    def scale_loss(original: Any, optimizer: Any, loss: Any) -> Any:
        """An overflow, which is normal at first, would leave the split check nothing to compare."""
        return loss if context.is_checking else original(optimizer, loss)

    override(torch.autograd, "backward", partial(_backward, context))
    override(torch.autograd, "grad", partial(_grad, context))
    for optimizer in (BaseOptimizer, keras.optimizers.LossScaleOptimizer):
        override(optimizer, "apply", partial(_apply, context))
    override(keras.optimizers.LossScaleOptimizer, "scale_loss", scale_loss)
    for name, stand_in in _UNSCALED.items():
        override(torch.amp.GradScaler, name, partial(_unless_checking, context, stand_in))
    register_optimizer_step_post_hook(lambda *_: _count_update(context))


def _unless_checking(
    context: Context, stand_in: Any, original: Any, scaler: Any, *args: Any, **kwargs: Any
) -> Any:
    return stand_in(*args, **kwargs) if context.is_checking else original(scaler, *args, **kwargs)


def _count_update(context: Context) -> None:
    """With --sync-every, each rank may skip a step for an overflow of its own."""
    if (step := context.step) and context.cell.spec.sync_every == 1:
        step.updates += 1


def can_defer(model: Any) -> bool:
    applies = getattr(type(model.optimizer), "apply", None)
    is_stock = applies in (BaseOptimizer.apply, keras.optimizers.LossScaleOptimizer.apply)
    return is_stock and is_default(model, "train_step") and is_default(model, "compute_metrics")


def _apply(
    context: Context, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None
) -> Any:
    step = context.step
    if step is None or not step.defers_gradients:
        if step and context.on_apply:
            return context.on_apply(list(grads))
        _count_update(context)
        return original(optimizer, grads, trainable_variables)
    weights = [variable._value for variable in trainable_variables]

    def arrive(summed: list[Any]) -> None:
        for weight, gradient in zip(weights, summed, strict=True):
            weight.grad = gradient
        if not context.is_checking:
            with context.inside(None):
                original(optimizer, summed, trainable_variables)

    _load(context, step, step.bucket, step.slot("gradient", optimizer.name), weights, grads, arrive)
    return None


@torch.compiler.disable
def _backward(context: Context, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
    step = context.step
    if step is None or step.is_in_backward:
        original(tensors, *args, **kwargs)
        return
    weights = [] if step.defers_gradients else _weights(context.model, tensors)
    earlier = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    with _in_backward(step):
        original(tensors, *args, **kwargs)
    if context.on_backward:
        reached = weights or _weights(context.model, tensors)
        context.on_backward(tensors, [weight.grad for weight in reached])
    if not weights:
        return
    summed = _sum(context, step, weights, [weight.grad for weight in weights])
    for weight, before, gradient in zip(weights, earlier, summed, strict=True):
        if before is not None and gradient is not None:
            gradient = before + gradient if gradient.requires_grad else before.add_(gradient)
        weight.grad = before if gradient is None else gradient


def _grad(
    context: Context, original: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    step = context.step
    if step is None or step.is_in_backward:
        return original(outputs, inputs, *args, **kwargs)
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
    with _in_backward(step):
        gradients = list(original(outputs, inputs, *args, **kwargs))
    if context.on_backward:
        context.on_backward(outputs, gradients)
    # Any other input, as in a gradient penalty, has this rank's rows.
    places = [at for at, each in enumerate(inputs) if _is_weight(each)]
    if places and not step.defers_gradients:
        summed = _sum(context, step, [inputs[at] for at in places], [gradients[a] for a in places])
        for at, gradient in zip(places, summed, strict=True):
            gradients[at] = gradient
    return tuple(gradients)


@contextmanager
def _in_backward(step: Step) -> Iterator[None]:
    """Activation checkpointing runs a backward pass within another."""
    step.is_in_backward = True
    try:
        yield
    finally:
        step.is_in_backward = False


def _is_weight(value: Any) -> bool:
    """By its type: the stand-ins that `torch.compile` traces with claim to be instances."""
    return issubclass(type(value), torch.nn.Parameter)


def _weights(model: Any, outputs: Any) -> list[Any]:
    """The model's come first, since one rank's rows may use a layer that another's do not."""
    found = dict.fromkeys(v._value for v in model.variables if v._value.requires_grad)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    nodes = [output.grad_fn for output in outputs if getattr(output, "grad_fn", None)]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if _is_weight(leaf := getattr(node, "variable", None)):
            found[leaf] = None
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return list(found)


@torch.compiler.disable
def _sum(context: Context, step: Step, weights: list[Any], gradients: list[Any]) -> list[Any]:
    if any(gradient is not None and gradient.requires_grad for gradient in gradients):
        if context.is_checking:
            raise UnsplittableError("it takes its weights' gradient with `create_graph=True`")
        if step.plan.whole:
            return gradients
    # Each of a GAN's passes reaches only some weights, and the rest need not travel.
    (reached,) = step.sum_now([torch.tensor([float(each is not None) for each in gradients])])
    places, bucket, summed = reached.nonzero().flatten().tolist(), Bucket(), list[Any]()
    own = [weights[at] for at in places], [gradients[at] for at in places]
    _load(context, step, bucket, step.slot("backward", _caller()), *own, summed.extend)
    step.send(bucket)
    by_place = dict(zip(places, summed, strict=True))
    return [by_place.get(at) for at in range(len(weights))]


def _caller() -> str:
    frames = traceback.walk_stack(sys._getframe())
    return next((str(line) for f, line in frames if is_the_users(f.f_code.co_filename)), "")


def _load(
    context: Context,
    step: Step,
    bucket: Bucket,
    slot: Slot,
    weights: Sequence[Any],
    gradients: Sequence[Any],
    arrive: Callable[[list[Any]], object],
) -> None:
    dense = [
        torch.zeros_like(weight) if gradient is None else gradient.to_dense()
        for weight, gradient in zip(weights, gradients, strict=True)
    ]
    if dense:
        step.observe(slot, dense)
    rule, spec = step.rule(slot), context.cell.spec
    if spec.sync_every > 1 and not context.is_checking:
        arrive([None if g is None else step.convert(g, rule, Rule.MEAN) for g in gradients])
        return
    counts: list[Any] = []

    def unload(sums: list[Any]) -> None:
        arrive(
            [
                (total if counts[0][at] else None)
                if own is None
                else (total.to_sparse(own.sparse_dim()) if own.is_sparse else total)
                for at, (own, total) in enumerate(zip(gradients, sums, strict=True))
            ]
        )

    is_there = [float(gradient is not None) for gradient in gradients]
    bucket.add([torch.tensor(is_there, device=step.gang.device)], 1, counts.extend)
    wire = torch.float16 if spec.compress and not context.is_checking else None
    bucket.add(dense, step.factor(rule), unload, wire)
