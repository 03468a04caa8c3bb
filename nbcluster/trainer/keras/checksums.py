"""Telling whether two ranks, or two passes, have the same batch."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


def checksums_of(data: Any, arrays: Callable[[Any], Iterable[np.ndarray]]) -> list[float]:
    """Of the input and of the target. `arrays` gives those in either."""
    parts = list(data[:2]) if isinstance(data, tuple | list) else [data]
    sums = [_checksum(arrays(part)) for part in parts if part is not None]
    return [sums[0], sums[-1]]


def _checksum(arrays: Iterable[np.ndarray]) -> float:
    total = 0
    for values in arrays:
        data = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
        total = zlib.crc32(data, total)
    return float(total)
