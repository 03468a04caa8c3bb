"""Making Python's and NumPy's random numbers the same on all ranks."""

import random

import numpy as np

from nbcluster.shipping.random_state import seed_unnoticed


def seed_python(seed: int) -> None:
    seed_unnoticed(seed)
    # What `np.random.default_rng()` takes its entropy from.
    np.random.bit_generator.randbits = random.Random(f"numpy {seed}").getrandbits  # type: ignore[attr-defined]


def entropy() -> random.Random | None:
    """What seeds `np.random.default_rng()`, if the run has made that repeatable."""
    source = getattr(np.random.bit_generator.randbits, "__self__", None)  # type: ignore[attr-defined]
    return source if type(source) is random.Random else None
