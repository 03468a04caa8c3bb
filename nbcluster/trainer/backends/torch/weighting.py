"""Weighting each rank's loss, so that the mean of the ranks' gradients is the global batch's.

A loss is a mean over something: rows, or the tokens that have a label. The ranks have different
numbers of those. The last nodes of the loss's own graph tell what it was divided by.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

from nbcluster.trainer.backends.torch.batches import Share
from nbcluster.trainer.backends.torch.gang import Gang

_MEAN, _SUM = 1, 2
_LINEAR = ("Add", "Sub", "Mul", "Div", "Neg", "Clone", "ToCopy", "Alias", "View", "Squeeze")
_DEEPEST = 8
# What a loss is, and the count if it is of the last two kinds.
Reading = tuple[Literal["unknown", "sum", "row mean", "label mean", "quotient"], Any]
_UNKNOWN: Reading = ("unknown", None)


class _Weighted(torch.autograd.Function):
    """Has the global batch's value, and this rank's part of its gradient."""

    @staticmethod
    def forward(state: Any, loss: Any, weight: Any, value: Any) -> Any:
        state.weight = weight.to(loss)
        return value.to(loss, copy=True).reshape(loss.shape)

    @staticmethod
    def backward(state: Any, gradient: Any) -> Any:
        return gradient * state.weight, None, None


def weigh(
    gang: Gang, loss: Any, share: Share, *, items: Any = None, others: Sequence[Any] = ()
) -> tuple[Any, Any]:
    """The loss to call backward on, and a table with a row of `others` for each rank.

    `items` is the count that the loss was told to divide by. It is a collective, and reads nothing
    back from the device.
    """
    kind, count = _read(loss.grad_fn, loss.output_nr)
    is_total = kind == "sum"
    if is_total and _factor(_behind_sink(loss.grad_fn, loss.output_nr)) == gang.ranks:
        # It was written for torchrun, and has allowed for the averaging.
        count, is_total = 1, False
    if items is not None and kind not in ("row mean", "label mean"):
        # It spans all the batches whose gradients are accumulated, so it counts with no rows too.
        count, is_total = items, False
    elif count is None or not share.rows:
        count = share.rows
    table = exchange(gang, [count, loss.detach() if share.rows else 0, *others])
    counts, losses = table[:, 0], table[:, 1]
    parts = (counts > 0).double() if is_total else (counts / counts.sum()).nan_to_num(0)
    # A mean over no labels is NaN.
    value = torch.where((parts > 0) | (counts.sum() == 0), losses * parts, 0).sum()
    weight = parts[gang.rank] * (gang.ranks if share.rows else 0)
    return _Weighted.apply(loss, weight, value), table[:, 2:]


def exchange(gang: Gang, values: Sequence[Any]) -> Any:
    """A table with each rank's numbers as a row, on this rank's device."""
    table = torch.zeros(gang.ranks, len(values), dtype=torch.float64, device=gang.device)
    own = table[gang.rank]
    for index, value in enumerate(values):
        if torch.is_tensor(value):
            own[index] = value.reshape(())
        elif value:
            own[index] = value
    dist.group.WORLD.allreduce([table]).wait()
    return table


def _factor(node: Any) -> Any:
    """Of a multiplication by a number."""
    other = getattr(node, "_saved_other", None) if node.name().startswith("Mul") else None
    is_number = other is not None and torch.as_tensor(other).device.type == "cpu"
    return float(other) if is_number and torch.as_tensor(other).numel() == 1 else None  # type: ignore[arg-type]


def _behind_sink(node: Any, output: int) -> Any:
    """DistributedDataParallel may pass all of a module's outputs through one node of its own."""
    if node is None or not node.name().startswith("_DDPSink"):
        return node
    return node.next_functions[output][0] if output < len(node.next_functions) else None


def _read(node: Any, output: int, depth: int = 0) -> Reading:
    if (node := _behind_sink(node, output)) is None or depth > _DEEPEST:
        return _UNKNOWN
    name = node.name().partition("Backward")[0]
    reduction = getattr(node, "_saved_reduction", None)
    if node.name() == "SumBackward0":
        summed = node.next_functions[0][0]
        is_of_means = summed is not None and summed.name().startswith(("Stack", "Mean"))
        return _UNKNOWN if is_of_means else ("sum", None)
    if reduction == _SUM:
        return "sum", None
    if reduction == _MEAN:
        is_labels = name.startswith("NllLoss")
        return ("label mean", node._saved_total_weight) if is_labels else ("row mean", None)
    edges = node.next_functions
    if name not in _LINEAR or (name == "Div" and edges[1:] and edges[1][0]):
        return _UNKNOWN
    terms = [_read(inner, index, depth + 1) for inner, index in edges if inner]
    if name == "Div" and terms[0][0] == "sum":
        divisor = torch.as_tensor(node._saved_other)
        return ("quotient", divisor.abs()) if divisor.numel() == 1 else _UNKNOWN
    # Of several terms, the first that has a count decides.
    counted = (term for term in terms if term[1] is not None)
    return next(counted, terms[0] if len({kind for kind, _ in terms}) == 1 else _UNKNOWN)
