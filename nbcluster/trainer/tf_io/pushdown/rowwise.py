"""Whether a function of a batch treats each row by itself, judged by its ops and never by a trial.

An op that is not known here counts as mixing rows. That costs speed, and never exactness.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nbcluster.trainer.tf_io.tensors import Tensor

_ELEMENTWISE = re.compile(
    "Abs|Add|AddV2|AsString|Cast|Ceil|ClipByValue|ComplexAbs|Cos|Div|DivNoNan|Equal|Exp|Expm1"
    "|Floor|FloorDiv|FloorMod|Greater|GreaterEqual|Identity|IsFinite|IsNan|Less|LessEqual|Log"
    "|Log1p|LogicalAnd|LogicalNot|LogicalOr|Maximum|Minimum|Mul|Neg|NotEqual|Pow|RealDiv"
    "|Reciprocal|Relu|Round|Rsqrt|SelectV2|Sigmoid|Sign|Sin|Sqrt|Square|SquaredDifference"
    "|StaticRegexReplace|StopGradient|StringLower|StringStrip|StringToHashBucketFast"
    "|StringToNumber|Sub|Tanh"
)
# Each takes rows first, and then settings. It needs this many axes for the first to be left alone.
_LEAST_RANK = {
    **dict.fromkeys(("ResizeArea", "ResizeBicubic", "ResizeBilinear", "ResizeNearestNeighbor"), 4),
    **dict.fromkeys(("AdjustContrastv2", "AdjustHue", "AdjustSaturation"), 4),
    **dict.fromkeys(("HSVToRGB", "RGBToHSV", "RFFT", "Softmax"), 2),
    "DecodeRaw": 1,
}
_ALONG_AXES = ("All", "Any", "ArgMax", "ArgMin", "Max", "Mean", "Min", "Prod", "ReverseV2", "Sum")


def is_rowwise(
    function: Callable[[list[Tensor], list[Tensor]], list[Tensor]],
    rows: Sequence[tf.TensorSpec],
    shared: Sequence[tf.TensorSpec],
) -> bool:
    """`function` takes tensors that have a row for each sample, and tensors for the whole batch."""
    if not all(spec.shape.rank and spec.dtype != tf.variant for spec in rows):
        return False
    with tf.__internal__.FuncGraph("rowwise").as_default() as graph:
        inputs = [tf.compat.v1.placeholder(s.dtype, [None, *s.shape[1:]]) for s in rows]
        outputs = function(inputs, [tf.compat.v1.placeholder(s.dtype, s.shape) for s in shared])
    with_rows = {tensor.ref() for tensor in inputs}
    for op in graph.get_operations():
        has_rows = [tensor.ref() in with_rows for tensor in op.inputs]
        if any(has_rows):
            ranks_are_known = all(t.shape.rank is not None for t in op.inputs if _is_data(t))
            if not ranks_are_known or not _keeps_rows(op, has_rows):
                return False
            with_rows.update(tensor.ref() for tensor in op.outputs)
    return all(tensor.ref() in with_rows for tensor in outputs)


def _is_data(tensor: Tensor) -> bool:
    return bool(tensor.dtype != tf.resource)


def _keeps_rows(op: Any, has_rows: list[bool]) -> bool:
    inputs = list(op.inputs)
    if _ELEMENTWISE.fullmatch(op.type):
        rank = max(tensor.shape.rank for tensor in inputs)
        return all(
            tensor.shape.rank == rank if rows else tensor.shape.rank < rank or tensor.shape[0] == 1
            for tensor, rows in zip(inputs, has_rows, strict=True)
        )
    if op.type == "Pack":
        return all(has_rows) and _spares_first(op.get_attr("axis"), inputs[0].shape.rank + 1)
    if op.type == "ConcatV2":
        axis = tf.get_static_value(inputs[-1])
        return all(has_rows[:-1]) and _spares_first(axis, inputs[0].shape.rank)
    if has_rows == [False, True, False]:
        if op.type == "GatherV2":
            return bool(tf.get_static_value(inputs[2]) == 0 and not op.get_attr("batch_dims"))
        return bool(op.type == "LookupTableFindV2" and inputs[2].shape.rank == 0)
    return not any(has_rows[1:]) and _keeps_rows_of_first(op, inputs[0].shape)


def _keeps_rows_of_first(op: Any, shape: Any) -> bool:
    rank = shape.rank
    second = tf.get_static_value(op.inputs[1]) if len(op.inputs) > 1 else None
    match op.type:
        case kind if kind in _LEAST_RANK:
            return bool(rank >= _LEAST_RANK[kind])
        case kind if kind in _ALONG_AXES:
            return _spares_first(second, rank)
        case "ExpandDims":
            return _spares_first(second, rank + 1)
        case "OneHot":
            return _spares_first(op.get_attr("axis"), rank + 1)
        case "Squeeze":
            return _spares_first(op.get_attr("squeeze_dims") or None, rank)
        case "Unpack":
            return _spares_first(op.get_attr("axis"), rank)
        case "Transpose":
            return second is not None and bool(second[0] == 0)
        case "Pad" | "PadV2" | "MirrorPad":
            return second is not None and not second[0].any()
        case "EnsureShape":
            return bool(tf.TensorShape(op.get_attr("shape"))[:1].as_list() == [None])
        case "Reshape":
            first, *rest = [0] if second is None else second.tolist() or [0]
            return bool(first == -1 and shape[1:].num_elements() == math.prod(rest))
        case "StridedSlice":
            return _slices_all_rows(op, rank)
        case "ParseExampleV2":
            shapes = map(tf.TensorShape, op.get_attr("dense_shapes"))
            is_dense = len(op.outputs) == len(op.get_attr("dense_shapes"))
            return is_dense and rank == 1 and all(each.is_fully_defined() for each in shapes)
    return False


def _spares_first(axes: Any, rank: int) -> bool:
    return axes is not None and bool(np.all(np.asarray(axes) % rank != 0))


def _slices_all_rows(op: Any, rank: int) -> bool:
    """Whether its index begins with `:`, or with a `...` that stands for an axis or more."""
    if (strides := tf.get_static_value(op.inputs[3])) is None:
        return False
    if op.get_attr("ellipsis_mask") & 1:
        return bool(len(strides) - 1 - op.get_attr("new_axis_mask").bit_count() < rank)
    is_whole = op.get_attr("begin_mask") & op.get_attr("end_mask") & 1 and strides[0] == 1
    return bool(
        is_whole and not (op.get_attr("new_axis_mask") | op.get_attr("shrink_axis_mask")) & 1
    )
