"""Making Python's, NumPy's and PyTorch's random numbers the same on all ranks."""

import random
import sys
from typing import Any

import numpy as np
import wrapt

from nbcluster.shipping.random_state import apply_waiting, seed_unnoticed


def seed_python(seed: int) -> None:
    seed_unnoticed(seed)
    # What `np.random.default_rng()` takes its entropy from.
    np.random.bit_generator.randbits = random.Random(f"numpy {seed}").getrandbits  # type: ignore[attr-defined]


def entropy() -> random.Random | None:
    """What seeds `np.random.default_rng()`, if the run has made that repeatable."""
    source = getattr(np.random.bit_generator.randbits, "__self__", None)  # type: ignore[attr-defined]
    return source if type(source) is random.Random else None


class TorchSeed:
    """For a cell that takes only its data from PyTorch, and may import it at any point."""

    def __init__(self) -> None:
        self._seed = 0
        wrapt.register_post_import_hook(self._on_import, "torch")

    def _on_import(self, module: Any) -> None:
        self.seed(self._seed)
        apply_waiting("torch")

    def seed(self, seed: int) -> None:
        self._seed = seed
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)

    @staticmethod
    def save() -> bytes | None:
        torch = sys.modules.get("torch")
        return torch.get_rng_state().numpy().tobytes() if torch else None

    @staticmethod
    def load(saved: Any) -> None:
        if saved and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))
