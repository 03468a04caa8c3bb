"""Running PyTorch's operations with no randomness, and undoing what they have written."""

import sys
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nbcluster.trainer.backends.keras_torch.coupling import CouplingWatch, memory_of, tensors_in

# Held still, a uniform draw is high enough for dropout to keep every unit.
_DRAWS = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), 0.9375),
    **dict.fromkeys(("randn", "randn_like", "normal", "exponential"), 0.5),
    "bernoulli": 1,
    "multinomial": 0,
}
_WHOLE_NUMBERS = ("randint", "randint_like", "random")
# On a GPU, these kernels draw by themselves.
_RATES = {"native_dropout": "p", "_cudnn_rnn": "dropout", "_cudnn_rnn_backward": "dropout"}


def place_of(tensor: Any) -> Hashable:
    return tensor.data_ptr(), tensor.numel()


class HeldStill(TorchDispatchMode):
    """It copies a tensor before the first write to it, and so needs no list of the variables."""

    def __init__(self) -> None:
        super().__init__()
        self.watch: CouplingWatch | None = None
        self.casts_to_half = False
        # The memory that depends on a random draw.
        self.noisy: set[Hashable] = set()
        self._made: set[Hashable] = set()
        self._saved: dict[Hashable, tuple[Any, Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = op.overloadpacket.__name__, list(args), dict(kwargs or {})
        for at, parameter in enumerate(op._schema.arguments):
            given, key = (args, at) if at < len(args) else (kwargs, parameter.name)
            if given is kwargs and key not in kwargs:
                continue
            if parameter.name == _RATES.get(name, "dropout_p"):
                given[key] = 0.0
            writes = parameter.alias_info and parameter.alias_info.is_write
            # Batch normalization does not declare its writes.
            if writes or parameter.name in ("running_mean", "running_var"):
                self._save(op, given[key])
        result = op(*args, **kwargs)
        if (still := _DRAWS.get(name.removesuffix("_"))) is not None:
            result.fill_(still)
        elif name.removesuffix("_") in _WHOLE_NUMBERS:
            bounds = [each for each in args if isinstance(each, int)]
            result.fill_(bounds[0] if len(bounds) > 1 else 0)
        inputs = set() if name == "lift_fresh" else set(map(memory_of, tensors_in((args, kwargs))))
        self._made |= set(map(memory_of, tensors_in(result))) - inputs
        outputs = tensors_in(args[0] if result is None and name.startswith("_foreach") else result)
        if still is not None or not self.noisy.isdisjoint(inputs):
            self.noisy.update(map(memory_of, outputs))
        else:
            self.noisy.difference_update(map(memory_of, outputs))
        if name == "_to_copy" and args[0].dtype == torch.float32:
            self.casts_to_half |= result.dtype in (torch.float16, torch.bfloat16)
        if not self.watch:
            return result
        self.watch.note(op, args, result, caller := sys._getframe(1))
        return self.watch.read(args[0], result, caller) if name == "_local_scalar_dense" else result

    def changes(self) -> Iterator[tuple[Hashable, Any, Any]]:
        """The place of each tensor that was written, its value before, and its value now."""
        return ((place, before, now) for place, (now, before) in self._saved.items())

    def undo(self) -> None:
        for tensor, before in reversed(self._saved.values()):
            tensor.data.copy_(before)

    def _save(self, op: Any, written: Any) -> None:
        for tensor in () if torch.Tag.inplace_view in op.tags else tensors_in(written):
            if memory_of(tensor) not in self._made and place_of(tensor) not in self._saved:
                self._saved[place_of(tensor)] = tensor.detach(), tensor.detach().clone()
