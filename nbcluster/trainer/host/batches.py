"""Global batches of NumPy arrays, and taking rows from them."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from nbcluster.keras_compat import BACKEND, array_slicing
from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.keras.arrays import is_numeric_array, numeric_column
from nbcluster.trainer.keras.checksums import checksums_of
from nbcluster.trainer.keras.seam import Batch


def map_leaves(function: Callable[[Any], Any], structure: Any) -> Any:
    return keras.tree.map_structure(lambda x: None if x is None else function(x), structure)


def leaves_of(structure: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(structure) if leaf is not None]


def as_arrays(data: Any) -> Any:
    return map_leaves(_as_array, data)


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray):
        return value
    if keras.ops.is_tensor(value):
        return np.asarray(keras.ops.convert_to_numpy(value))
    if hasattr(value, "todense"):
        return np.asarray(value.todense())
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def batch_of(data: Any) -> Batch:
    data = as_arrays(data)
    lengths = {len(leaf) for leaf in leaves_of(data) if leaf.ndim}
    total = max(lengths, default=1)

    def rows(start: int, end: int) -> Any:
        if end - start == total:
            return data
        return map_leaves(lambda leaf: leaf[start:end] if leaf.ndim else leaf, data)

    return Batch(total, rows, lambda: checksums_of(data, leaves_of), divisible=len(lengths) == 1)


def column(array: Any) -> Callable[[np.ndarray], np.ndarray]:
    if is_numeric_array(array):
        return numeric_column(array)
    if type(array).__name__ == "RaggedTensor":
        raise ClusterError(
            f"Keras on {BACKEND} pads a RaggedTensor, and each rank would pad its "
            "rows to another length. Pad it first with `.to_tensor()`, or batch it with tf.data."
        )
    sliceable = array_slicing.convert_to_sliceable(array, target_backend="numpy")
    return lambda rows: np.asarray(sliceable.convert_to_numpy(sliceable[rows]))
