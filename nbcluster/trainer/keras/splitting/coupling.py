"""Finding the place where a step lets one sample's result depend on the others.

Comparing numbers shows only what the sample at hand brings out: `sum(keep * error) / sum(keep)`
splits perfectly until a batch has padding. So the operations of an eager step are followed too.
"""

import linecache
import sys
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import keras

from nbcluster.trainer.core.tracebacks import is_the_users

_LOOPS = {"map_fn", "while_loop", "scan", "vectorized_map"}
_NOT_ORIGINS = (
    *("nbcluster.trainer.backends", "nbcluster.trainer.tf_io", "nbcluster.trainer.keras.splitting"),
    *("keras.src.losses", "keras.src.metrics"),
    "tensorflow.python.eager.backprop",
)


class Coupling(NamedTuple):
    where: str
    # It divides by a total over the samples, and so differs on some batch, if not on this one.
    is_certain: bool
    # A Keras loss can be given the whole batch.
    is_in_loss: bool


class Taint(NamedTuple):
    # It sums up several samples; or it has as many entries as some of them passed a test.
    is_pooled: bool = False
    is_filtered: bool = False
    couplings: frozenset[Coupling] = frozenset()


class Operation(NamedTuple):
    pools: bool
    is_mean: bool
    divides_by_a_total: bool
    # A sum over the batch may pass through it, and still add up over its parts.
    is_linear: bool
    # It picks the entries that pass a test; or it puts such entries back in their places.
    filters: bool
    unfilters: bool
    # Whether its first input, and its first output, have an axis for the samples.
    takes_rows: bool
    gives_rows: bool


def has_rows(tensor: Any, rows: int) -> bool:
    return any(size and size % rows == 0 for size in getattr(tensor, "shape", ()))


def follow(op: Operation, taints: Sequence[Taint], caller: FrameType) -> Taint:
    """That of its outputs, from those of the inputs that depend on the batch."""
    pooled, filtered = any(t.is_pooled for t in taints), any(t.is_filtered for t in taints)
    pools = op.pools and not op.gives_rows and (filtered or op.takes_rows)
    divides = op.divides_by_a_total or (pools and filtered and op.is_mean)
    mixes = pooled and not (op.is_linear and all(t.is_pooled for t in taints))
    couplings = frozenset().union(*(taint.couplings for taint in taints))
    if (divides or (mixes and not couplings)) and (found := _origin(caller, divides=divides)):
        couplings |= {found}
    return Taint(
        pools or (pooled and not op.gives_rows),
        not pools and not op.unfilters and (filtered or op.filters),
        couplings,
    )


def _origin(start: FrameType, *, divides: bool) -> Coupling | None:
    """None for a backward pass, and for what our overrides and Keras's losses put right."""
    frames = [frame for frame, _ in traceback.walk_stack(start)]
    for frame in frames:
        module, owner = frame.f_globals.get("__name__", ""), _self(frame)
        is_users = is_the_users(frame.f_code.co_filename)
        if is_users or (module.startswith("keras.src.layers") and isinstance(owner, keras.Layer)):
            where = line_of(frame, frame.f_lineno) if is_users else f"the layer {owner.name}"
            in_loss = any(isinstance(_self(f), keras.Loss) for f in frames)
            return Coupling(where, divides and is_users and not is_in_a_loop(), in_loss)
        if module.startswith(_NOT_ORIGINS):
            return None
    return None


def is_in_a_loop() -> bool:
    """One of TensorFlow's, whose body may have a single sample."""
    return any(frame.f_code.co_name in _LOOPS for frame, _ in traceback.walk_stack(sys._getframe()))


def _self(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None


def line_of(frame: FrameType, number: int) -> str:
    source = linecache.getline(frame.f_code.co_filename, number).strip()
    return f"line {number}, `{source}`"
