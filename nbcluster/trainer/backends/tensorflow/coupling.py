"""Following an eager step's operations, for `keras/splitting/coupling.py`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from nbcluster.trainer.keras.splitting.coupling import Coupling, Operation, Taint, follow, has_rows

_POOLING = {"Sum", "Mean", "Max", "Min", "Prod", "Any", "All", "EuclideanNorm"}
_DIVISIONS = {"RealDiv", "DivNoNan", "Div"}
# A sum over the batch may pass through these, and still add up over its parts.
_LINEAR = {
    *("Add", "AddV2", "AddN", "Sub", "Neg", "Cast", "Identity", "Reshape", "Squeeze", "Pack"),
    *("ExpandDims", "Sum", "Mean", "Mul", "MulNoNan", "StopGradient", *_DIVISIONS),
}
_UNFILTERING = re.compile("Scatter|Segment|ToTensor|ToDense|Stitch|Bincount")
_OF_SHAPE_ALONE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}


class CouplingWatch:
    def __init__(self, data: Any, rows: int) -> None:
        self._rows = rows
        leaves = tf.nest.flatten(data, expand_composites=True)
        # Every tensor that depends on the batch's values.
        self._taints = {leaf._id: Taint() for leaf in leaves if hasattr(leaf, "_id")}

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
                    self._taints[gradient._id] = Taint(couplings=couplings)

    def _taint(self, value: Any) -> Taint | None:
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
        operation = Operation(
            pools=op in _POOLING,
            is_mean=op == "Mean",
            divides_by_a_total=op in _DIVISIONS and bool(given[1] and given[1].is_pooled),
            is_linear=op in _LINEAR,
            filters=op == "Where" and self._has_rows(inputs[0]),
            unfilters=bool(_UNFILTERING.search(op)),
            takes_rows=self._has_rows(inputs[0]),
            gives_rows=self._has_rows(outputs[0]),
        )
        taint = follow(operation, taints, sys._getframe(1))
        self._taints |= {output._id: taint for output in outputs}

    def _has_rows(self, tensor: Any) -> bool:
        return has_rows(tensor, self._rows)
