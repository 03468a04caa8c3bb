"""Following a step's operations, for `keras/splitting/coupling.py`."""

import re
import traceback
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from nbcluster.trainer.core.tracebacks import is_the_users
from nbcluster.trainer.keras.splitting.coupling import (
    Coupling,
    Operation,
    Taint,
    follow,
    has_rows,
    line_of,
)

_POOLING = {
    *("sum", "nansum", "mean", "max", "min", "amax", "amin", "prod", "any", "all", "logsumexp"),
    *("var", "std", "var_mean", "std_mean", "linalg_vector_norm", "count_nonzero"),
}
_LINEAR = {"add", "sub", "rsub", "neg", "_to_copy", "clone", "stack", "sum", "mean", "mul", "div"}
_UNFILTERING = re.compile("scatter|index_put|index_add|index_copy|bincount")
_OF_SHAPE_ALONE = re.compile("_like$|^new_")
_MEAN, _USUAL_IGNORED = 1, -100
# What a total is taken to be, to find out whether the step branches on it.
EXTREMES: list[dict[type, Any]] = [
    {bool: False, int: 0, float: -1e6},
    {bool: True, int: 10_000, float: 1e6},
]


def tensors_in(values: Any) -> list[Any]:
    leaves = tree_leaves(values)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.layout is torch.strided]


def memory_of(tensor: Any) -> Hashable:
    """The same for all of a tensor's views. A bare address might pass to other memory, on one rank
    and not on another."""
    memory: Hashable = StorageWeakRef(tensor.untyped_storage())
    return memory


class CouplingWatch:
    def __init__(self, data: Any, rows: int, extreme: dict[type, Any] | None = None) -> None:
        self._rows, self._extreme = rows, extreme or {}
        # The lines on which the user's code turns a total over the batch into a Python value.
        self.readings: dict[tuple[Any, int], str] = {}
        # All memory that depends on the batch's values.
        self._taints: dict[Hashable, Taint | None] = {
            memory_of(x): Taint() for x in tensors_in(data)
        }
        # Totals over the batch that have become Python's numbers.
        self._totals: set[Any] = set()

    def behind(self, values: Any) -> set[Coupling]:
        return {coupling for taint in self._taints_of(values) for coupling in taint.couplings}

    def pass_on(self, outputs: Any, gradients: Sequence[Any]) -> None:
        """A backward pass need not use the value that it is the gradient of."""
        taint = Taint(couplings=frozenset(self.behind(outputs)))
        self._taints |= {memory_of(gradient): taint for gradient in tensors_in(gradients)}

    def note(self, op: Any, args: Sequence[Any], result: Any, caller: FrameType) -> None:
        name, taints = op.overloadpacket.__name__.removesuffix("_"), self._taints_of(args)
        outputs, taint = tensors_in(result), None
        if name == "_local_scalar_dense" and any(each.is_pooled for each in taints):
            self._totals.add(result)
        if not outputs or (op.is_view and name != "lift_fresh"):
            return
        if taints and not _OF_SHAPE_ALONE.search(name):
            operation = Operation(
                pools=name in _POOLING,
                is_mean=name == "mean" or name.endswith("_loss"),
                divides_by_a_total=self._divides_by_a_total(name, args),
                is_linear=name in _LINEAR,
                filters=self._filters(name, args),
                unfilters=bool(_UNFILTERING.search(name)),
                takes_rows=has_rows(args[0], self._rows),
                gives_rows=has_rows(outputs[0], self._rows),
            )
            is_reduced_loss = operation.is_mean and not outputs[0].ndim
            taint = follow(
                operation._replace(pools=operation.pools or is_reduced_loss), taints, caller
            )
        self._taints |= {memory_of(output): taint for output in outputs}

    def read(self, tensor: Any, value: Any, caller: FrameType) -> Any:
        """What the step gets for `item`. An extreme only once in each place, so that loops end."""
        if not any(taint.is_pooled for taint in self._taints_of(tensor)):
            return value
        frames = (frame for frame, _ in traceback.walk_stack(caller))
        frame = next(f for f in frames if not f.f_globals.get("__name__", "").startswith("torch."))
        place = frame.f_code, frame.f_lasti
        if place in self.readings or not is_the_users(frame.f_code.co_filename):
            return value
        self.readings[place] = line_of(frame, frame.f_lineno)
        return self._extreme.get(type(value), value)

    def _taints_of(self, values: Any) -> list[Taint]:
        return [taint for x in tensors_in(values) if (taint := self._taints.get(memory_of(x)))]

    def _divides_by_a_total(self, name: str, args: Sequence[Any]) -> bool:
        if name in ("nll_loss_forward", "nll_loss2d_forward"):
            _, labels, weights, reduction, ignored = args
            skips = ignored != _USUAL_IGNORED or bool((labels == ignored).any())
            is_uneven = skips or weights is not None or self._is_filtered(labels)
            return reduction == _MEAN and is_uneven
        if name not in ("div", "reciprocal"):
            return False
        divisor = args[name == "div"]
        if taints := self._taints_of(divisor):
            return taints[0].is_pooled
        is_number = not isinstance(divisor, torch.Tensor) or not divisor.ndim
        return is_number and float(divisor) in self._totals

    def _is_filtered(self, tensor: Any) -> bool:
        return any(taint.is_filtered for taint in self._taints_of(tensor))

    def _filters(self, name: str, args: Sequence[Any]) -> bool:
        if name not in ("index", "masked_select", "nonzero"):
            return False
        tests = args[:1] if name == "nonzero" else tensors_in(args[1])
        tests = [test for test in tests if name == "nonzero" or test.dtype == torch.bool]
        return any(has_rows(test, self._rows) and self._taints_of(test) for test in tests)
