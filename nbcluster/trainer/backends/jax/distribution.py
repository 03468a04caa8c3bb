"""`keras.distribution` on a gang that is ready, and whose ranks all see each whole batch."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import keras
import numpy as np

from nbcluster import keras_compat
from nbcluster.incell import rank
from nbcluster.shipping.kinds.jax_shards import is_split
from nbcluster.trainer.backends.jax import arrays
from nbcluster.trainer.core.overrides import override, override_everywhere


def install() -> None:
    """After `trainer/keras/saving.py`'s overrides."""
    library = keras_compat.of_backend("distribution_lib")
    # It would also choose a new seed.
    override(library, "initialize", lambda original, *args, **kwargs: None)
    for name in {"distribute_tensor", "distribute_variable"} & vars(library).keys():
        override(library, name, _distribute)
    for kind in (keras.distribution.DataParallel, keras.distribution.ModelParallel):
        if hasattr(kind, "distribute_dataset"):
            override(kind, "distribute_dataset", lambda original, self, dataset: dataset)
    for function in (keras.saving.save_model, keras.saving.save_weights):
        override_everywhere(function, _save)


def lay_out(model: Any) -> None:
    """A model that was built before the distribution was set, as one from the notebook is."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return
    for variable in model.variables:
        _place(variable, distribution, variable)
    # As when an optimizer is built, each of its variables lies like the weight that it is for.
    for optimizer in (each for each in vars(model).values() if isinstance(each, keras.Optimizer)):
        weights = sorted(model.variables, key=lambda weight: -len(weight.path))
        for variable in (each for each in optimizer.variables if each._layout is None):
            alike = (weight for weight in weights if weight.shape == variable.shape)
            own = (w for w in alike if variable.name.startswith(w.path.replace("/", "_")))
            _place(variable, distribution, next(own, variable))


def _place(variable: Any, distribution: Any, like: Any) -> None:
    if variable._layout is None:
        variable._layout = like._layout or _backend_layout(distribution.get_variable_layout(like))
        variable.assign(variable.value)


def _backend_layout(layout: Any) -> Any:
    return getattr(layout, "backend_layout", layout)


def _distribute(original: Any, tensor: Any, layout: Any) -> Any:
    """JAX would first gather every rank's whole copy, to compare them, and fail on a NaN."""
    sharding = _backend_layout(layout)
    is_own = isinstance(tensor, np.ndarray) or (
        isinstance(tensor, jax.Array)
        and not isinstance(tensor, jax.core.Tracer)
        and tensor.is_fully_addressable
    )
    if is_own and isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_addressable:
        return arrays.place(np.asarray(tensor), sharding)
    return original(tensor, layout)


def _save(original: Any, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    """Only rank 0 writes to a URL, but it needs the others to read their variables too."""
    is_url = isinstance(filepath, str) and keras_compat.file_utils.is_remote_path(filepath)
    if rank() and is_url and any(is_split(variable.value) for variable in model.variables):
        with tempfile.TemporaryDirectory() as folder:
            return original(model, Path(folder, Path(filepath).name), *args, **kwargs)
    return original(model, filepath, *args, **kwargs)
