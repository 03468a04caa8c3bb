"""How JAX's objects travel. Imported only where JAX already is."""

from typing import Any

import jax
import numpy as np

from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import Kind, constant

# Those that change a result. The rest are about the machine.
_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl"),
    *("jax_threefry_partitionable", "jax_numpy_rank_promotion", "jax_numpy_dtype_promotion"),
    *("jax_debug_nans", "jax_debug_infs", "jax_disable_jit"),
)


def kind_of_type(cls: type) -> Kind | None:
    return _ARRAY if cls.__name__ == "ArrayImpl" and issubclass(cls, jax.Array) else None


def settings() -> dict[str, Any]:
    values = (jax.config.values[name] for name in _SETTINGS)
    return {name: getattr(v, "value", v) for name, v in zip(_SETTINGS, values, strict=True)}


def apply_settings(values: dict[str, Any]) -> None:
    for name, value in values.items() - settings().items():
        jax.config.update(name, value)


def random_state() -> None:
    """It has no global generator."""


def _reduce_array(array: Any) -> Reduction:
    return _array, (np.asarray(array), array.weak_type)


def _array(values: np.ndarray, is_weak: bool) -> Any:
    # A copy, since the values may lie in a file, and JAX may write over an array that it is given.
    return (
        jax.numpy.asarray(values.item()) if is_weak and not values.ndim else jax.numpy.array(values)
    )


_ARRAY = constant(_reduce_array)
