"""Reading and setting the learning rate of whatever a loop trains."""

from collections.abc import Callable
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
_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "max_lrs", "eta_min", "_last_lr")
# In the place of zero, from which no schedule could be scaled back.
_LEAST_RATE = 1e-30
KEEPS_ITS_LENGTH = (
    "The cell's learning rate scheduler keeps the length that it was made with, whatever the "
    "number of epochs is now."
)


def bare(value: Any) -> Any:
    """Optimizers and schedulers without Accelerate's wrappers, in lists and dicts too."""
    if isinstance(value, dict | list | tuple):
        return [bare(part) for part in (value.values() if isinstance(value, dict) else value)]
    inner = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}
    name = inner.get(type(value).__name__)
    return bare(getattr(value, name)) if name else value


def scheduled_loop(
    epochs: int, optimizers: list[Any], schedulers: list[Any], notice: Callable[[str], None]
) -> Loop:
    """A library's loop, all of whose schedulers are known. They keep their shape, and are scaled to
    pass through a new rate."""

    def set_rate(rate: float) -> None:
        for optimizer in optimizers:
            group = optimizer.param_groups[0]
            # Where the schedule is at zero, as when it warms up, the new rate is its peak.
            now = float(group["lr"]) or float(group.get("initial_lr", 0))
            own = [
                each for each in schedulers if bare(getattr(each, "optimizer", None)) is optimizer
            ]
            if now and own:
                for values in (
                    *optimizer.param_groups,
                    *(each.__dict__ for each in _with_inner(own)),
                ):
                    _scale(values, max(rate, _LEAST_RATE) / now)
                if group["lr"] and any(map(_is_rising, own)):
                    notice(
                        f"The schedule is still warming up. To pass through {rate:g} now, it is "
                        f"scaled to a peak of {float(group['initial_lr']):g}."
                    )
            else:
                _set_rate(optimizer, rate)

    why_fixed = None if rate_of(optimizers) is not None else "the optimizer has none"
    peak = _peak_from_zero(optimizers)
    return Loop(epochs, lambda: rate_of(optimizers), set_rate, why_fixed, peak_rate=peak)


def _is_rising(scheduler: Any) -> bool:
    curves = getattr(scheduler, "lr_lambdas", ())[:1]
    return any(curve(scheduler.last_epoch + 1) > curve(scheduler.last_epoch) for curve in curves)


def _peak_from_zero(state: Any) -> float | None:
    if rate_of(state) != 0:
        return None
    return float(found_in(state, Optimizer)[0].param_groups[0].get("initial_lr", 0))


def replace_curve(scheduler: Any, curve: Any) -> None:
    """Of a LambdaLR."""
    scheduler.lr_lambdas = [curve] * len(scheduler.lr_lambdas)
    scheduler._last_lr = [base * curve(scheduler.last_epoch) for base in scheduler.base_lrs]
    for group, rate in zip(scheduler.optimizer.param_groups, scheduler._last_lr, strict=True):
        group["lr"] = rate


def _with_inner(schedulers: list[Any]) -> list[Any]:
    return [x for s in schedulers for x in (s, *_with_inner(list(getattr(s, "_schedulers", ()))))]


def _scale(values: dict[str, Any], factor: float) -> None:
    for name in values.keys() & _RATES:
        if isinstance(old := values[name], list):
            values[name] = [each * factor for each in old]
        else:
            values[name] = old.mul_(factor) if torch.is_tensor(old) else old * factor


def rate_of(state: Any) -> float | None:
    optimizers = found_in(state, Optimizer)
    rate = optimizers[0].param_groups[0].get("lr") if optimizers else None
    return None if rate is None else float(rate)


def controlled_loop(epochs: int, state: Any) -> Loop:
    state = bare(state)

    def set_rate(rate: float) -> None:
        for optimizer in found_in(state, Optimizer):
            _set_rate(optimizer, rate)

    peak = _peak_from_zero(state)
    return Loop(int(epochs), lambda: rate_of(state), set_rate, _why_fixed(state), peak_rate=peak)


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
