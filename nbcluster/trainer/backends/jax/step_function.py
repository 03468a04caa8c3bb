"""A training or test step on the whole gang's devices.

It is compiled for the whole batch, and XLA divides it. So a loss over the whole batch, batch
normalization and dropout all give what one process would, with nothing to check or correct.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nbcluster.keras_compat import python_utils
from nbcluster.trainer.backends.jax import fusing
from nbcluster.trainer.backends.jax.placing import State
from nbcluster.trainer.host.batches import leaves_of, map_leaves
from nbcluster.trainer.host.seam import HostSeam
from nbcluster.trainer.keras.seam import Batch, StepResults
from nbcluster.trainer.keras.separability import is_all_keras
from nbcluster.trainer.keras.stepper import whole_batches


class _Launch(NamedTuple):
    logs: Any
    has_control: bool
    rows: int
    own_rows: int
    seconds: float
    was_compiled: bool


class StepFunction:
    def __init__(self, seam: HostSeam, model: Any, function: Callable[..., Any]) -> None:
        self._seam, self._model, self._function = seam, model, function
        self._trains = function == model.train_step
        self._state: State | None = None
        self._compiled: dict[Any, Any] = {}
        self._shapes: set[str] = set()
        self._compiles_anyway: bool | None = None

    def groups(self) -> list[list[Any]]:
        model = self._model
        of_optimizer = [model.optimizer.variables] if self._trains else []
        own = [model.trainable_variables, model.non_trainable_variables]
        return [*own, *of_optimizer, model.metrics_variables]

    def forget_variables(self) -> None:
        """Listing them takes too long to do in every step."""
        self._state = None

    def launch(self, batches: Sequence[Batch], has_control: bool | None) -> _Launch:
        state = self._state = self._state or State(self.groups())
        is_eager = self._is_eager(state, batches[0])
        if is_eager or not batches[0].divisible:
            self._say_that_it_is_whole(is_eager=is_eager)
        placed = [batch.whole() if is_eager else state.layout.place(batch) for batch in batches]
        began, totals = time.perf_counter(), [batch.total for batch in batches]
        shapes = f"{totals} {[leaf.shape for leaf in leaves_of(placed)]}"
        if has_control is not None:
            # With other shapes, the ranks would run other programs, and mix up their data.
            has_control = self._seam.gang.any(has_control, f"step {shapes}")
        logs = (self._eagerly if is_eager else self._on_all)(state, batches, placed)
        was_compiled = shapes in self._shapes
        self._shapes.add(shapes)
        own = sum(totals if is_eager else map(state.layout.own_rows, batches))
        seconds = time.perf_counter() - began
        return _Launch(logs, bool(has_control), sum(totals), own, seconds, was_compiled)

    def read(self, launches: Sequence[_Launch]) -> StepResults:
        began = time.perf_counter()
        logs = jax.device_get([launch.logs for launch in launches])
        seconds = time.perf_counter() - began + sum(launch.seconds for launch in launches)
        return StepResults(
            list(map(python_utils.pythonify_logs, logs)),
            launches[-1].has_control,
            sum(launch.rows for launch in launches),
            sum(launch.own_rows for launch in launches),
            (seconds, None) if all(launch.was_compiled for launch in launches) else None,
        )

    def _is_eager(self, state: State, batch: Batch) -> bool:
        if self._model.run_eagerly or self._model.jit_compile:
            return bool(self._model.run_eagerly)
        if self._compiles_anyway is None:
            self._compiles_anyway = self._seam.gang.replicas > 1 and self._can_compile(state, batch)
        return not self._compiles_anyway

    def _can_compile(self, state: State, batch: Batch) -> bool:
        """Keras compiles no model with a layer such as `RandomRotation`, for TensorFlow's sake.
        Code of the user's might then count on running in each step."""
        if not (self._uncompiled_layers() and is_all_keras(self._model)):
            return False
        values = [variable.value for variable in state.variables]
        try:
            jax.eval_shape(partial(self._step, state.sizes), values, batch.whole())
        except Exception:
            return False
        return True

    def _uncompiled_layers(self) -> list[str]:
        return [layer.name for layer in self._model._flatten_layers() if not layer.supports_jit]

    def _on_all(self, state: State, batches: Sequence[Batch], placed: list[Any]) -> Any:
        layout = state.layout
        if (step := self._compiled.get(state.key)) is None:
            sizes = state.sizes

            def trimmed_step(values: list[Any], data: Any, total: int | None) -> Any:
                return self._step(sizes, values, layout.trim(data, total) if total else data)

            keeps = fusing.is_worth_a_copy([variable.value for variable in state.variables])
            step = jax.jit(
                trimmed_step,
                out_shardings=(layout.whole, state.shardings),
                static_argnums=2,
                donate_argnums=() if keeps else 0,
            )
            self._compiled[state.key] = step
        for batch, data in zip(batches, placed, strict=True):
            logs, values = step(state.read(), data, batch.total if layout.splits(batch) else None)
            state.write(values)
        return logs

    def _eagerly(self, state: State, batches: Sequence[Batch], placed: list[Any]) -> Any:
        for data in placed:
            before = [variable.value for variable in state.variables]
            logs, values = self._step(state.sizes, before, map_leaves(jnp.asarray, data))
            for variable, value in zip(state.variables, values, strict=True):
                variable.assign(value)
        return logs

    def _step(self, sizes: Sequence[int], values: list[Any], data: Any) -> tuple[Any, list[Any]]:
        rest = iter(values)
        before = [list(islice(rest, size)) for size in sizes]
        logs, after = self._function(tuple(map(list, before)), data)
        # As Keras assigns them: a step of the user's may give back fewer, or other types.
        groups = zip(before, after, strict=True)
        values = [
            jnp.asarray(new, old.dtype)
            for olds, news in groups
            for old, new in zip(olds, [*news, *olds[len(news) :]], strict=False)
        ]
        return logs, values

    def _say_that_it_is_whole(self, *, is_eager: bool) -> None:
        if not is_eager:
            cause = "the tensors of a batch differ in length (give each a row for each sample)"
        elif (layers := self._uncompiled_layers()) and not self._model.run_eagerly:
            cause = f"Keras does not compile the layer {layers[0]} (apply it in the input pipeline)"
        else:
            cause = "it is not compiled (leave out `run_eagerly=True` and `jit_compile=False`)"
        if self._seam.gang.replicas > 1:
            self._seam.cell.outbox.notice(whole_batches(self._model, cause, trains=self._trains))
