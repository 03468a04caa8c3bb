"""Reading and setting the learning rate of whatever a loop trains."""

import weakref
from collections.abc import Iterator
from typing import Any

import jax
import keras
import numpy as np

from nbcluster.trainer.backends.jax import arrays
from nbcluster.trainer.backends.jax.checkpoint_state import raw_value, set_raw_value
from nbcluster.trainer.backends.jax.lockstep import Lockstep
from nbcluster.trainer.backends.jax.loop_state import LoopState, nnx_classes, parts_of
from nbcluster.trainer.core.controls import NO_OPTIMIZER, Loop
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras import rates

_RATE, _DEEPEST = "learning_rate", 10
_NOT_IN_THE_STATE = (
    "it is not in the loop's state. Make the optimizer with "
    "optax.inject_hyperparams(optax.adam)(learning_rate=...), and pass its state in "
    "nbcluster.epochs(n, state=...)"
)
_STATELESS = "the loop hands `stateless_apply` its own copy of the optimizer's variables"


class Rates:
    def __init__(self, lockstep: Lockstep) -> None:
        self._lockstep = lockstep
        self._of_keras, self._has_own_copies = weakref.WeakSet[Loop](), False

    def install(self) -> None:
        override(keras.Optimizer, "stateless_apply", self._note_stateless)

    def begin(self) -> None:
        self._has_own_copies = False

    def controlled_loop(self, epochs: int, state: LoopState) -> Loop:
        if not (found := list(_injected(state.first))):
            loop = rates.controlled_loop(epochs, state.first)
            if loop.why_rate_is_fixed == NO_OPTIMIZER:
                loop.why_rate_is_fixed = _NOT_IN_THE_STATE
            elif self._has_own_copies:
                loop.why_rate_is_fixed = _STATELESS
            else:
                self._of_keras.add(loop)
            return loop
        is_scheduled = any(_RATE in parts_of(each.get("hyperparams_states")) for each in found)

        def rate() -> float | None:
            first = next(_injected(state.now()), None)
            value = None if first is None else _array(first["hyperparams"][_RATE])
            # An earlier loop may have donated it.
            is_gone = value is None or (isinstance(value, jax.Array) and value.is_deleted())
            return None if is_gone else float(np.ravel(np.asarray(value))[0])

        def set_rate(new: float) -> None:
            for each in _injected(state.now()):
                _set(each["hyperparams"], new)

        return Loop(int(epochs), rate, set_rate, _why_fixed(found, is_scheduled=is_scheduled))

    def _note_stateless(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._lockstep.is_in_a_step:
            self._has_own_copies = True
            for loop in self._of_keras:
                loop.why_rate_is_fixed = _STATELESS
        return original(*args, **kwargs)


def _why_fixed(found: list[dict[Any, Any]], *, is_scheduled: bool) -> str | None:
    values = [_array(each["hyperparams"][_RATE]) for each in found]
    if is_scheduled:
        return "the optimizer follows a schedule"
    if len({float(rate) for value in values for rate in np.ravel(np.asarray(value))}) > 1:
        return "the loop's optimizers have different rates"
    return None


def _injected(value: Any, depth: int = 0) -> Iterator[dict[Any, Any]]:
    """The fields of each state of `optax.inject_hyperparams` that has a learning rate."""
    parts = {} if isinstance(value, keras.Layer) or depth > _DEEPEST else parts_of(value)
    if "inner_state" in parts and _RATE in parts_of(parts.get("hyperparams")):
        yield parts
    else:
        for part in parts.values():
            yield from _injected(part, depth + 1)


def _array(value: Any) -> Any:
    return raw_value(value) if isinstance(value, nnx_classes("Variable")) else value


def _set(hyperparams: Any, rate: float) -> None:
    """Optax leaves this dict mutable for the purpose. The step need not be compiled again."""
    old = _array(holder := hyperparams[_RATE])
    values = np.full(np.shape(old), rate, getattr(old, "dtype", np.float32))
    is_placed = isinstance(old, jax.Array) and old.committed
    new = arrays.place(values, old.sharding) if is_placed else jax.numpy.asarray(values)
    if holder is old:
        hyperparams[_RATE] = new
    else:
        set_raw_value(holder, new)
