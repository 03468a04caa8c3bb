"""Keeping the replicas' copies of a model equal."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from nbcluster.trainer.keras.seam import Seam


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
    if variables and seam.gang.replicas > 1:
        total = seam.gang.sum_ranks(_read(seam, variables), "average")
        _write(seam, variables, total / seam.gang.ranks)


def make_equal(seam: Seam, variables: Sequence[Any]) -> bool:
    """Give all ranks rank 0's values if theirs differ, and say whether they did."""
    gang, variables = seam.gang, [v for v in variables if keras.backend.is_float_dtype(v.dtype)]
    if gang.ranks == 1 or not variables:
        return False
    # Squares, so that reordering the sums on a GPU stays far below a real difference.
    checks = [float(np.square(seam.read(v)[0], dtype=np.float64).sum()) for v in variables]
    table = gang.table(checks, "checksum")
    if np.allclose(table, table[0], rtol=1e-6, atol=0, equal_nan=True):
        return False
    values = _read(seam, variables)
    _write(seam, variables, gang.sum_ranks(np.zeros_like(values) if gang.rank else values, "equal"))
    return True


def average_weights(seam: Seam, model: Any, last: np.ndarray | None) -> np.ndarray | None:
    """For --sync-every. It returns the average, which is the next call's `last`."""
    gang, weights = seam.gang, model.trainable_variables
    if gang.replicas == 1 or not weights:
        return last
    began, values = time.perf_counter(), _read(seam, weights)
    # Half precision would lose the weights, but not their change.
    base = last if seam.cell.spec.compress else None
    own = values if base is None else ((values - base) / gang.ranks).astype(np.float16)
    sent = time.perf_counter()
    total = gang.sum_ranks(own, "average")
    network = time.perf_counter() - sent
    values = total / gang.ranks if base is None else base + total
    _write(seam, weights, values)
    # As in a step, packing and unpacking are computing.
    seam.cell.reporter.time_step(0, 0, 0, time.perf_counter() - began, network)
    return np.asarray(values)


def _read(seam: Seam, variables: Sequence[Any]) -> np.ndarray:
    """The values end to end, averaged over this rank's devices."""
    return np.concatenate([np.ravel(sum(c) / len(c)) for c in map(seam.read, variables)])


def _write(seam: Seam, variables: Sequence[Any], flat: np.ndarray) -> None:
    ends = np.cumsum([np.prod(variable.shape, dtype=int) for variable in variables])
    for variable, values in zip(variables, np.split(flat, ends[:-1]), strict=True):
        seam.write(variable, [values.reshape(variable.shape).astype(variable.dtype)])
