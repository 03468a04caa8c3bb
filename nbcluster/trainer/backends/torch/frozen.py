"""The pretrained weights under an adapter, which a checkpoint leaves out while they are unchanged.

The cell loads them again in each pass, and the checkpoint has just enough to tell that they are the
same.
"""

from typing import Any

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

_SAMPLES = 1024
_WHOLE = ", in all "


class FrozenWeights:
    """One for each cell."""

    def __init__(self) -> None:
        self._first_seen = WeakIdKeyDictionary()
        self._trained = WeakIdKeyDictionary()

    def note(self, module: Any) -> None:
        """As a loop begins, and again as it saves."""
        parts = list(module.modules())
        has_adapter = any("peft_config" in vars(part) for part in parts)
        # A sample would miss the few rows of new tokens.
        tables = {id(part.weight) for part in parts if isinstance(part, torch.nn.Embedding)}
        for weight in module.parameters():
            is_plain = type(weight) is torch.nn.Parameter and not weight.is_meta
            # PyTorch cannot move a sharded weight that has a weak reference.
            if is_plain and weight.requires_grad:
                # Frozen later, it is still not what the cell has loaded.
                self._trained[weight] = True
            is_new = weight not in self._first_seen and weight not in self._trained
            if has_adapter and is_plain and is_new:
                whole = _whole(weight) if id(weight) in tables else ""
                self._first_seen[weight] = fingerprint(weight), weight._version, whole

    def stand_ins(self) -> dict[int, str]:
        """By a tensor's identity, what a checkpoint holds in its place."""
        return {
            id(weight): first + whole
            for weight, (first, version, whole) in self._first_seen.items()
            if not (weight.requires_grad or weight in self._trained)
            and (fingerprint(weight), weight._version) == (first, version)
        }

    def changed_weights(self, model: Any) -> dict[str, Any] | None:
        """The rest of its state dict. None if that is all of it."""
        unchanged = self.stand_ins()
        weights = model.state_dict(keep_vars=True) if unchanged else {}
        kept = {
            name: value.detach() if torch.is_tensor(value) else value
            for name, value in weights.items()
            if id(value) not in unchanged
        }
        return kept if len(kept) < len(weights) else None


def matches(tensor: Any, stand_in: str) -> bool:
    return stand_in == fingerprint(tensor) + (_whole(tensor) if _WHOLE in stand_in else "")


def _whole(tensor: Any) -> str:
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return _WHOLE + xxhash.xxh3_64_hexdigest(flat.view(torch.uint8).numpy())


def fingerprint(tensor: Any) -> str:
    """By a sample, since reading a large model from its device takes seconds."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: len(flat) // _SAMPLES | 1].to("cpu", copy=True).contiguous()
    digest = xxhash.xxh3_64_hexdigest(sample.view(torch.uint8).numpy())
    return f"{tensor.dtype} {tuple(tensor.shape)} {digest}"
