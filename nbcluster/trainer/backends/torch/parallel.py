"""DistributedDataParallel and optimizers in a cell."""

import weakref
from collections.abc import MutableMapping
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import override

_reduced: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def install(context: Context) -> None:
    override(DistributedDataParallel, "__init__", partial(_wrap, context))
    register_optimizer_step_pre_hook(partial(_before_step, context, weakref.WeakSet()))


def _wrap(
    context: Context, original: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any
) -> None:
    if context.running:
        context.wrappers += 1
        if len(args) < 5 and not kwargs.get("process_group") and not kwargs.get("device_mesh"):
            context.gang.meet("DistributedDataParallel()")
    original(wrapper, module, *args, **kwargs)
    _reduced[wrapper] = trainable(wrapper)


@torch.compiler.disable
def _before_step(context: Context, placed: Any, optimizer: Any, args: Any, kwargs: Any) -> None:
    """An optimizer from a notebook with no GPU has its state on the CPU, and `module.to(device)`
    moves only the parameters."""
    if context.running:
        context.has_stepped = True
    if optimizer not in placed:
        placed.add(optimizer)
        if any(
            torch.is_tensor(value) and value.ndim and value.device != weight.device
            for weight, state in optimizer.state.items()
            if torch.is_tensor(weight)
            for value in state.values()
        ):
            optimizer.load_state_dict(optimizer.state_dict())


def trainable(wrapper: Any) -> set[int]:
    """It averages the gradients of only those weights that were trainable when it was made."""
    weights = wrapper.parameters() if isinstance(wrapper, DistributedDataParallel) else ()
    return {id(weight) for weight in weights if weight.requires_grad}


def reduced(wrapper: Any) -> set[int]:
    """Those that were. A copy of a wrapper is taken to be new."""
    if wrapper not in _reduced:
        _reduced[wrapper] = trainable(wrapper)
    return _reduced[wrapper]


def wrapper_in(model: Any) -> Any:
    return next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)


def describe(wrapper: Any, orders: MutableMapping[Any, list[int]]) -> tuple[bool, list[int] | None]:
    """After its first step it sorts the gradients into buckets, in the order in which they came.
    With three ranks or more, a gradient's place decides the order of its sum, and so its bits."""
    order = None
    if wrapper._has_rebuilt_buckets and wrapper.process_group.size() > 2:
        if wrapper not in orders:
            weights, sparse = wrapper._build_params_for_reducer()
            places = {id(weight): index for index, weight in enumerate(weights)}
            buckets = [] if any(sparse) else wrapper.reducer._get_zeros_like_grad_buckets()
            found = (id(weight) for bucket in buckets for weight in bucket.parameters())
            orders[wrapper] = [places[key] for key in found if key in places]
        order = orders[wrapper]
    return wrapper.require_forward_param_sync, order


def sort_buckets(modules: list[Any]) -> None:
    """What the second step would do, so that a checkpoint after the first has the order too.
    It is a collective."""
    for wrapper in (part for module in modules for part in module.modules()):
        is_waiting = isinstance(wrapper, DistributedDataParallel) and not wrapper.static_graph
        if is_waiting and not wrapper._has_rebuilt_buckets and wrapper.process_group.size() > 2:
            wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()


def restore(wrapper: Any, described: tuple[bool, list[int] | None]) -> None:
    """A backward pass in that order makes it sort them in the same way."""
    wrapper.require_forward_param_sync, order = described
    weights, sparse = wrapper._build_params_for_reducer()
    is_special = wrapper.static_graph or wrapper._has_rebuilt_buckets or any(sparse)
    if order and not is_special and len(order) == len(weights):
        with torch.enable_grad():
            wrapper.reducer.prepare_for_forward()
            wrapper.reducer.prepare_for_backward([])
            # Autograd begins with what was computed last.
            torch.autograd.backward([weights[index].sum() for index in reversed(order)])
        wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()
