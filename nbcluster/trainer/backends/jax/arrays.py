"""Making arrays that span the gang."""

from typing import Any

import jax
import numpy as np


def place(values: np.ndarray, sharding: Any) -> Any:
    """From a rank's own copy of the whole, with no collective. It keeps only its part."""
    return jax.make_array_from_callback(values.shape, sharding, lambda at: np.array(values[at]))


def replicated(array: Any, sharding: Any) -> Any:
    """From a rank's own copy, with no collective. On its own device it is not copied."""
    devices = list(sharding.addressable_devices_indices_map(array.shape))
    copies = jax.device_put([array] * len(devices), devices)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, copies)
