"""How JAX's objects travel. Imported only where JAX already is."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.functions import Reduction, is_importable
from nbcluster.shipping.kinds import Kind, constant, jax_shards, kind_by_pickling

# Those that change a result. The rest are about the machine.
_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl"),
    *("jax_threefry_partitionable", "jax_numpy_rank_promotion", "jax_numpy_dtype_promotion"),
    *("jax_debug_nans", "jax_debug_infs", "jax_disable_jit"),
)
# Their arrays are weights, which come back however large they are.
_MODELS = {"flax.Variable", "flax.TrainState"}


def kind_of_type(cls: type) -> Kind | None:
    """By name, since most of these classes are private, and move."""
    names = [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]
    if _MODELS.intersection(names):
        return replace(kind_by_pickling(cls), weight_bytes=_weight_bytes)
    return next((_KINDS[name] for name in names if name in _KINDS), None)


def settings() -> dict[str, Any]:
    values = (jax.config.values[name] for name in _SETTINGS)
    return {name: getattr(v, "value", v) for name, v in zip(_SETTINGS, values, strict=True)}


def apply_settings(values: dict[str, Any]) -> None:
    for name, value in values.items() - settings().items():
        jax.config.update(name, value)


def random_state() -> None:
    """It has no global generator."""


def _weight_bytes(value: Any) -> int:
    return sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(value))


def _by_the_trainer(value: Any) -> Reduction | None:
    reducer = jax_shards.reducer.get()
    return reducer(value) if reducer else None


def _donated() -> Any:
    """What is left of an array that a jitted function has written over."""
    (array := jax.device_put(np.zeros(1, np.float32))).delete()
    return array


def _reduce_array(array: Any) -> Reduction:
    if array.is_deleted():
        return _donated, ()
    if reduction := _by_the_trainer(array):
        return reduction
    if jax_shards.is_split(array):
        raise ClusterError("The array is split between the ranks, and cannot travel alone.")
    return jax_shards.from_pieces, (*jax_shards.traits(array), jax_shards.only_piece(array))


def _reduce_mesh(mesh: Any) -> Reduction:
    if reduction := _by_the_trainer(mesh):
        return reduction
    raise ClusterError("it names this process's devices, and not the workers'")


def _reduce_key(key: Any) -> Reduction:
    if key.is_deleted():
        return _donated, ()
    return _key, (key._base_array, str(jax.random.key_impl(key)))


def _key(data: Any, implementation: str) -> Any:
    return jax.random.wrap_key_data(data, impl=implementation)


def _reduce_function(function: Any) -> Any:
    """A library's own, such as `jax.nn.relu`, stays the one that the other side has."""
    return function.__qualname__ if is_importable(function) else NotImplemented


_KINDS = {
    "jaxlib.ArrayImpl": constant(_reduce_array),
    "jax.PRNGKeyArray": constant(_reduce_key),
    **dict.fromkeys(("jax.Mesh", "keras.DeviceMesh"), constant(_reduce_mesh)),
    **dict.fromkeys(("jax.Sharding", "jaxlib.Sharding"), constant()),
    **dict.fromkeys(("jaxlib.PjitFunction", "jax.custom_jvp"), constant(_reduce_function)),
}
