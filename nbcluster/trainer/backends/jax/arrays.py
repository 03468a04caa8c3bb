"""Arrays that span the gang, and their way to and from one rank."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_split(array: Any) -> bool:
    """Whether this rank lacks a part of it."""
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def whole(array: Any) -> np.ndarray:
    """It is a collective if the array is split."""
    return np.asarray(
        multihost_utils.process_allgather(array, tiled=True) if is_split(array) else array
    )


def replicated(array: Any, sharding: Any) -> Any:
    """From a rank's own copy, with no collective. On its own device it is not copied."""
    devices = list(sharding.addressable_devices_indices_map(array.shape))
    copies = jax.device_put([array] * len(devices), devices)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)
