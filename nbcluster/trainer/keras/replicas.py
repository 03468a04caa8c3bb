"""Keeping the replicas' copies of a model equal."""

import sys
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from nbcluster.trainer.keras.seam import Seam

OWN_STATISTICS = (
    "BatchNormalization uses the statistics of each replica's rows, not of the whole "
    "batch, so the weights will differ from one machine's. `--sync-batchnorm` makes them "
    "equal, with three small collectives for each such layer and step."
)


def meet(seam: Seam, model: Any, method: str) -> None:
    """Ranks that come from different lines must not pair up, however alike their tensors."""
    frame, lines, filename = sys._getframe(), [], seam.cell.spec.filename
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_filename == filename:
            lines.append(frame.f_lineno)
    seam.gang.any(False, f"{method} {lines}")
    # A hand-written loop leaves each replica with its own.
    average_moving_statistics(seam, model)


def average_moving_statistics(seam: Seam, model: Any) -> None:
    layers = (x for x in model._flatten_layers() if isinstance(x, keras.layers.BatchNormalization))
    trained = (layer for layer in layers if layer.built and layer.trainable)
    variables = [v for layer in trained for v in (layer.moving_mean, layer.moving_variance)]
    if variables and seam.has_own_statistics and seam.gang.replicas > 1:
        total = seam.gang.sum_ranks(read(seam, variables), "average")
        write(seam, variables, total / seam.gang.ranks)


def make_equal(seam: Seam, variables: Sequence[Any]) -> bool:
    """Give all ranks rank 0's values if theirs differ, and say whether they did."""
    gang, variables = seam.gang, [v for v in variables if keras.backend.is_float_dtype(v.dtype)]
    if gang.ranks == 1 or not variables:
        return False
    checks, copies = [], []
    for variable in variables:
        # Of one that is split between the ranks, they have no copies.
        if isinstance(value := seam.read(variable)[0], np.ndarray | np.generic):
            # Squares, so that reordering the sums on a GPU stays far below a real difference.
            checks.append(float(np.square(value, dtype=np.float64).sum()))
            copies.append(variable)
    variables, table = copies, gang.table(checks, "checksum")
    if np.allclose(table, table[0], rtol=1e-6, atol=0, equal_nan=True):
        return False
    values = read(seam, variables)
    write(seam, variables, gang.sum_ranks(np.zeros_like(values) if gang.rank else values, "equal"))
    return True


def read(seam: Seam, variables: Sequence[Any]) -> np.ndarray:
    """The values end to end, averaged over this rank's devices."""
    return np.concatenate([np.ravel(sum(c) / len(c)) for c in map(seam.read, variables)])


def write(seam: Seam, variables: Sequence[Any], flat: np.ndarray) -> None:
    ends = np.cumsum([np.prod(variable.shape, dtype=int) for variable in variables])
    for variable, values in zip(variables, np.split(flat, ends[:-1]), strict=True):
        seam.write(variable, [values.reshape(variable.shape).astype(variable.dtype)])
