"""Reading and setting the learning rate of whatever a loop trains."""

from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from nbcluster.trainer.core.controls import NO_OPTIMIZER, Loop, found_in

# These go on from whatever rate they find. The others compute it afresh.
_RELATIVE = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.ReduceLROnPlateau,
)


def rate_of(state: Any) -> float | None:
    optimizers = found_in(state, Optimizer)
    rate = optimizers[0].param_groups[0].get("lr") if optimizers else None
    return None if rate is None else float(rate)


def controlled_loop(epochs: int, state: Any) -> Loop:
    def set_rate(rate: float) -> None:
        for optimizer in found_in(state, Optimizer):
            _set_rate(optimizer, rate)

    return Loop(int(epochs), lambda: rate_of(state), set_rate, _why_fixed(state))


def _why_fixed(state: Any) -> str | None:
    optimizers, schedulers = found_in(state, Optimizer), found_in(state, lr_scheduler.LRScheduler)
    if not optimizers:
        return NO_OPTIMIZER
    if rate_of(state) is None:
        return "the optimizer has none"
    for scheduler in schedulers:
        if not isinstance(scheduler, _RELATIVE):
            return f"its {type(scheduler).__name__} would set it back at its next step"
    for optimizer in optimizers:
        is_named = any(scheduler.optimizer is optimizer for scheduler in schedulers)
        if "initial_lr" in optimizer.param_groups[0] and not is_named:
            return "the optimizer has a scheduler; pass that too in nbcluster.epochs(n, state=...)"
    return None


def _set_rate(optimizer: Any, rate: float) -> None:
    """It is the first group's. The others keep their ratios to it."""
    first = float(optimizer.param_groups[0]["lr"])
    for group in optimizer.param_groups:
        # Remembered, since a rate of zero has no ratios.
        if first and len(optimizer.param_groups) > 1:
            group["lr_ratio"] = float(group["lr"]) / first
        new = rate * group.get("lr_ratio", 1)
        if torch.is_tensor(group["lr"]):
            group["lr"].fill_(new)
        else:
            group["lr"] = new
