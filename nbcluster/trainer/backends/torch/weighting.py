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
# What a loss is, and the count if it is of the last three kinds.
Reading = tuple[Literal["unknown", "sum", "row mean", "mean", "label mean", "quotient"], Any]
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
    last = _behind_sink(loss.grad_fn, loss.output_nr)
    if kind == "sum" and items is not None and _is_times_a_tensor(last):
        # As in `total * (1 / items)`.
        kind = "unknown"
    is_total = kind == "sum"
    if is_total and _factor(last) == gang.ranks:
        # It was written for torchrun, and has allowed for the averaging.
        count, is_total = 1, False
    divisor = count if kind == "quotient" and items is not None else 0
    if items is not None and kind == "unknown":
        # It spans all the batches whose gradients are accumulated, so it counts with no rows too.
        count = items
    elif count is None or not share.rows:
        count = share.rows
    table = exchange(gang, [count, loss.detach() if share.rows else 0, divisor, items, *others])
    counts, losses, divisors, all_items = table[:, :4].unbind(1)
    if kind == "quotient" and items is not None:
        # The loss has heeded the count if it divides by the same multiple of it on all ranks.
        ratios = divisors / all_items.clamp(min=1)
        counts = torch.where(torch.isclose(ratios, ratios[0]).all(), all_items, counts)
    parts = (counts > 0).double() if is_total else (counts / counts.sum()).nan_to_num(0)
    # A mean over no labels is NaN.
    value = torch.where((parts > 0) | (counts.sum() == 0), losses * parts, 0).sum()
    weight = parts[gang.rank] * (gang.ranks if share.rows else 0)
    return _Weighted.apply(loss, weight, value), table[:, 4:]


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


def _is_times_a_tensor(node: Any) -> bool:
    """A Python number is saved as itself, or in double precision."""
    names = ("_saved_self", "_saved_other") if node.name().startswith("Mul") else ()
    factors = (getattr(node, name, None) for name in names)
    return any(
        isinstance(f, torch.Tensor) and f.is_floating_point() and f.dtype != torch.float64
        for f in factors
    )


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
    if name == "Mean" and hasattr(node, "_saved_self_sym_numel"):
        inner, index = edges[0]
        if not node._saved_self_sym_sizes:
            return _read(inner, index, depth + 1)
        if inner is not None and inner.name().startswith(("Stack", "Mean")):
            # What is left to average may be several losses, or columns.
            return _UNKNOWN if inner.name().startswith("Stack") else ("row mean", None)
        return "mean", node._saved_self_sym_numel
    if name not in _LINEAR or (name == "Div" and edges[1:] and edges[1][0]):
        return _UNKNOWN
    terms = [_read(inner, index, depth + 1) for inner, index in edges if inner]
    if name == "Div" and terms[0][0] == "sum":
        divisor = torch.as_tensor(node._saved_other)
        return ("quotient", divisor.abs()) if divisor.numel() == 1 else _UNKNOWN
    # Of several terms, the first with a count of labels decides. A later mean may be of weights.
    counted = (term for term in terms if term[0] in ("label mean", "quotient"))
    decides = terms and (terms[0][0].endswith("mean") or len({kind for kind, _ in terms}) == 1)
    return next(counted, terms[0] if decides else _UNKNOWN)
