"""Reading and setting the learning rate of whatever a loop trains."""

from collections.abc import Sequence
from typing import Any

import keras

from nbcluster.trainer.core.controls import NO_OPTIMIZER, Loop


def _optimizers(state: Any) -> list[Any]:
    """Those in `state`, and those that its models hold as attributes, as a GAN does."""
    if isinstance(state, keras.optimizers.Optimizer):
        return [getattr(state, "inner_optimizer", state)]
    if isinstance(state, keras.Model):
        held = {name: v for name, v in vars(state).items() if isinstance(v, keras.Optimizer)}
        if len(held) > 1 and not state.optimizer.built:
            # The default that `compile()` makes, which such a model never uses.
            del held["optimizer"]
        state = held
    parts = state.values() if isinstance(state, dict) else state
    is_container = isinstance(state, dict | list | tuple)
    return [found for part in parts for found in _optimizers(part)] if is_container else []


def controlled_loop(epochs: int, state: Any, callbacks: Sequence[Any] = ()) -> Loop:
    optimizers = _optimizers(state)
    reason = None
    if not optimizers:
        reason = NO_OPTIMIZER
    elif not all(isinstance(optimizer._learning_rate, keras.Variable) for optimizer in optimizers):
        reason = "the optimizer follows a schedule"
    elif any(isinstance(callback, keras.callbacks.LearningRateScheduler) for callback in callbacks):
        reason = "a LearningRateScheduler callback sets it in every epoch"

    def rate() -> float | None:
        if not (now := _optimizers(state)):
            return None
        value = now[0].learning_rate
        return float(value.numpy() if isinstance(value, keras.Variable) else value)

    def set_rate(rate: float) -> None:
        for optimizer in optimizers:
            optimizer.learning_rate = rate

    return Loop(int(epochs), rate, set_rate, reason)
