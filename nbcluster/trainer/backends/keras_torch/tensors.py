"""From the host's arrays to the tensors that Keras would give a step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from nbcluster.trainer.host.batches import map_leaves
from nbcluster.trainer.keras.seam import Batch


def as_tensors(data: Any, *, keeps_dtypes: bool = False) -> Any:
    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind in "OSU":
            return leaf
        return keras.ops.convert_to_tensor(leaf, leaf.dtype.name if keeps_dtypes else None)

    return map_leaves(convert, data)


def as_loaded(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Keras narrows 64-bit types, but not a `DataLoader`'s, whose labels PyTorch's losses need."""

    def rows(batch: Batch, start: int, end: int) -> Any:
        return as_tensors(batch.rows(start, end), keeps_dtypes=True)

    for batch in batches:
        yield replace(batch, rows=partial(rows, batch))
