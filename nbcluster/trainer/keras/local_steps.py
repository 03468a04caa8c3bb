"""`--sync-every`: joining the replicas' weights after each has taken steps of its own."""

import time
from typing import Any

import numpy as np

from nbcluster.trainer.keras import replicas
from nbcluster.trainer.keras.resuming import FitState
from nbcluster.trainer.keras.seam import Seam


def join_weights(seam: Seam, model: Any, state: FitState) -> None:
    gang, spec, weights = seam.gang, seam.cell.spec, model.trainable_variables
    if gang.replicas == 1 or not weights:
        return
    began, values, last = time.perf_counter(), replicas.read(seam, weights), state.last_average
    # Half precision would lose the weights, but not their change.
    base = last if spec.compress else None
    own = values if base is None else ((values - base) / gang.ranks).astype(np.float16)
    sent = time.perf_counter()
    total = gang.sum_ranks(own, "average")
    network = time.perf_counter() - sent
    values = total / gang.ranks if base is None else base + total
    # An epoch may end just after they were joined, and the momentum must not move them again.
    if spec.outer_optimizer and last is not None and state.local_steps > state.joined_at:
        values = _outer_step(state, last, values - last, *spec.outer_optimizer)
    replicas.write(seam, weights, values)
    state.last_average, state.joined_at = np.asarray(values), state.local_steps
    # As in a step, packing and unpacking are computing.
    seam.cell.reporter.time_step(0, 0, 0, time.perf_counter() - began, network)


def _outer_step(
    state: FitState, last: np.ndarray, change: np.ndarray, rate: float, momentum: float
) -> Any:
    """As in DiLoCo: the replicas' mean change is the gradient for SGD with Nesterov momentum."""
    velocity = change if state.velocity is None else momentum * state.velocity + change
    state.velocity = velocity
    return last + rate * (change + momentum * velocity)
