"""Finding the place where a step lets one sample's result depend on the others.

Comparing numbers shows only what the sample at hand brings out: `sum(keep * error) / sum(keep)`
splits perfectly until a batch has padding. So the operations of an eager step are followed too.
"""

import contextlib
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from nbcluster.trainer.core.tracebacks import is_the_users

_POOLING = {"Sum", "Mean", "Max", "Min", "Prod", "Any", "All", "EuclideanNorm"}
_DIVISIONS = {"RealDiv", "DivNoNan", "Div"}
# A sum over the batch may pass through these, and still add up over its parts.
_LINEAR = {
    *("Add", "AddV2", "AddN", "Sub", "Neg", "Cast", "Identity", "Reshape", "Squeeze", "Pack"),
    *("ExpandDims", "Sum", "Mean", "Mul", "MulNoNan", "StopGradient", *_DIVISIONS),
}
_UNFILTERING = re.compile("Scatter|Segment|ToTensor|ToDense|Stitch|Bincount")
_LOOPS = {"map_fn", "while_loop", "scan", "vectorized_map"}
_OF_SHAPE_ALONE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_NOT_ORIGINS = (
    *("nbcluster.trainer.backends", "nbcluster.trainer.tf_io"),
    *("keras.src.losses", "keras.src.metrics"),
    "tensorflow.python.eager.backprop",
)


class Coupling(NamedTuple):
    where: str
    # It divides by a total over the samples, and so differs on some batch, if not on this one.
    is_certain: bool
    # A Keras loss can be given the whole batch.
    is_in_loss: bool


class _Taint(NamedTuple):
    # It sums up several samples; or it has as many entries as some of them passed a test.
    is_pooled: bool = False
    is_filtered: bool = False
    couplings: frozenset[Coupling] = frozenset()


class CouplingWatch:
    def __init__(self, data: Any, rows: int) -> None:
        self._rows = rows
        leaves = tf.nest.flatten(data, expand_composites=True)
        # Every tensor that depends on the batch's values.
        self._taints = {leaf._id: _Taint() for leaf in leaves if hasattr(leaf, "_id")}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        op_callbacks.add_op_callback(self._note)
        try:
            yield
        finally:
            op_callbacks.remove_op_callback(self._note)

    def behind(self, values: Any) -> set[Coupling]:
        taints = map(self._taint, tf.nest.flatten(values, expand_composites=True))
        return {coupling for taint in taints if taint for coupling in taint.couplings}

    def pass_on(self, target: Any, gradients: Any) -> None:
        """A backward pass need not use the value that it is the gradient of."""
        if couplings := frozenset(self.behind(target)):
            for gradient in tf.nest.flatten(gradients, expand_composites=True):
                if hasattr(gradient, "_id"):
                    self._taints[gradient._id] = _Taint(couplings=couplings)

    def _taint(self, value: Any) -> _Taint | None:
        return self._taints.get(getattr(value, "_id", None))

    def _note(
        self,
        op: str,
        inputs: Any,
        attributes: Any,
        outputs: Any,
        op_name: Any = None,
        graph: Any = None,
    ) -> None:
        op, given = tf.compat.as_str(op), list(map(self._taint, inputs))
        taints = [taint for taint in given if taint]
        if not taints or not outputs or op in _OF_SHAPE_ALONE or graph:
            return
        pooled, filtered = any(t.is_pooled for t in taints), any(t.is_filtered for t in taints)
        pools = op in _POOLING and not self._has_rows(outputs[0])
        pools &= filtered or self._has_rows(inputs[0])
        divides = op in _DIVISIONS and bool(given[1] and given[1].is_pooled)
        divides |= pools and filtered and op == "Mean"
        mixes = pooled and (op not in _LINEAR or not all(t.is_pooled for t in taints))
        couplings = frozenset().union(*(taint.couplings for taint in taints))
        if (divides or (mixes and not couplings)) and (found := _origin(divides)):
            couplings |= {found}
        taint = _Taint(
            pools or (pooled and not self._has_rows(outputs[0])),
            not pools
            and not _UNFILTERING.search(op)
            and (filtered or (op == "Where" and self._has_rows(inputs[0]))),
            couplings,
        )
        self._taints |= {output._id: taint for output in outputs}

    def _has_rows(self, tensor: Any) -> bool:
        return any(size and size % self._rows == 0 for size in getattr(tensor, "shape", ()))


def _origin(divides: bool) -> Coupling | None:
    """None for a backward pass, and for what our overrides and Keras's losses put right."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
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
