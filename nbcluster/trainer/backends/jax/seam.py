"""JAX's side of `trainer/keras/seam.py`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import keras
import numpy as np

from nbcluster import keras_compat
from nbcluster.keras_compat import Trainer
from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.kinds.jax_shards import is_split
from nbcluster.trainer.backends.jax import distribution
from nbcluster.trainer.backends.jax.lockstep import Lockstep
from nbcluster.trainer.backends.jax.placing import is_laid_out
from nbcluster.trainer.backends.jax.step_function import StepFunction
from nbcluster.trainer.core.overrides import override, override_everywhere
from nbcluster.trainer.host.batches import as_arrays, map_leaves
from nbcluster.trainer.host.seam import HostSeam
from nbcluster.trainer.keras import overrides
from nbcluster.trainer.keras.seam import Batch
from nbcluster.trainer.keras.stepper import Launched, Stepper


class _Stepper(Stepper):
    seam: "Seam"
    step: StepFunction

    def launch(self, iterator: Iterator[Any], *, is_last: bool) -> Launched:
        with self.seam.lockstep.step():
            return super().launch(iterator, is_last=is_last)

    def __call__(self, first: Any, batches: Iterator[Any] | None = None) -> Any:
        if batches is None:
            return super().__call__(first)
        # As `train_on_batch` calls it: with the variables' values, and to get them back.
        logs = super().__call__(batches)
        return logs, tuple([variable.value for variable in group] for group in self.step.groups())


class Seam(HostSeam):
    has_own_statistics = False

    def __init__(self) -> None:
        super().__init__()
        self.lockstep = Lockstep()

    def install(self) -> None:
        super().install()
        overrides.install(self)
        distribution.install()
        for kind in ("train", "test"):
            override(Trainer, f"make_{kind}_function", partial(self._make_function, kind))
        override(Trainer, "predict_on_batch", _predict_on_batch)
        override_everywhere(keras_compat.data_adapters.get_data_adapter, _whole_adapter)
        override(keras.Optimizer, "finalize_variable_values", _finalize)
        keras_compat.leave_jax_placement_to_us()

    def can_take_turns(self, model: Any) -> bool:
        is_shared = keras.distribution.distribution() or any(map(is_laid_out, model.variables))
        return super().can_take_turns(model) and not is_shared

    def build(self, model: Any, first: Callable[[], Batch]) -> None:
        if keras_compat.uses_nnx():
            raise ClusterError(
                "`fit` and `evaluate` cannot be shared out with KERAS_NNX_ENABLED. Turn it off, "
                "or train in a loop of your own."
            )
        if keras_compat.x64_mode() == "explicit_x64":
            raise ClusterError(
                "`fit` and `evaluate` cannot be shared out with Keras's x64_mode. Use "
                "`jax.config.update('jax_enable_x64', True)` instead."
            )
        distribution.lay_out(model)
        if keras_compat.needs_building(model):
            model._symbolic_build(data_batch=map_leaves(_as_placed, first().whole()))

    def step_function(self, model: Any, function: Callable[..., Any]) -> StepFunction:
        return StepFunction(self, model, function)

    def predict_function(self, model: Any) -> Callable[[list[Any]], Any]:
        distribution.lay_out(model)
        is_eager = model.run_eagerly or not model.jit_compile
        step = model.predict_step if is_eager else jax.jit(model.predict_step)

        def predict(data: Any) -> Any:
            if not keras_compat.is_built(model):
                with keras.StatelessScope():
                    model(keras.utils.unpack_x_y_sample_weight(data)[0])
            groups = model.trainable_variables, model.non_trainable_variables
            outputs, after = step(tuple([v.value for v in group] for group in groups), data)
            for variable, value in zip(groups[1], after, strict=True):
                variable.assign(value)
            return map_leaves(np.asarray, outputs)

        def predict_function(batches: list[Any]) -> Any:
            outputs = [predict(map_leaves(jax.numpy.asarray, data)) for data in batches]
            return keras.tree.map_structure(lambda *parts: self.concatenate(parts), *outputs)

        return predict_function

    def read(self, variable: Any) -> list[np.ndarray]:
        """A split one is left as it is. It converts to NumPy only on all ranks at once."""
        return [variable.value if is_split(variable.value) else np.asarray(variable.value)]

    def write(self, variable: Any, values: Sequence[np.ndarray]) -> None:
        if isinstance(values[0], jax.Array) and variable._layout is not None:
            variable.assign(values[0])
        else:
            # A copy, since a step writes over its variables' memory.
            variable.assign(jax.numpy.array(np.asarray(values[0])))

    def _make_function(self, kind: str, original: Any, model: Any, force: bool = False) -> None:
        distribution.lay_out(model)
        stepper = getattr(model, f"{kind}_function")
        if stepper is None or force:
            setattr(
                model, f"{kind}_function", _Stepper(self, model, getattr(model, f"{kind}_step"))
            )
        elif isinstance(stepper, _Stepper):
            stepper.step.forget_variables()
        # What an earlier `train_on_batch` has left, a callback would write back.
        model._jax_state = None


def _as_placed(array: np.ndarray) -> Any:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))


def _finalize(original: Any, optimizer: Any, variables: Any) -> None:
    """A weight and its average would be one array, and a later step would write over both."""
    original(optimizer, variables)
    for variable in variables if optimizer.use_ema else ():
        variable.assign(jax.numpy.copy(variable.value))


def _predict_on_batch(original: Any, model: Any, x: Any) -> Any:
    model.make_predict_function()
    return model.predict_function([(as_arrays(x),)])


def _whole_adapter(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a distribution, Keras would refuse arrays, and deal out others' whole batches."""
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        return original(*args, **kwargs)
    finally:
        keras.distribution.set_distribution(distribution)
