"""Making Python's and NumPy's random numbers the same on all ranks."""

import random

import numpy as np


def seed_python(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    # What `np.random.default_rng()` takes its entropy from.
    np.random.bit_generator.randbits = random.Random(f"numpy {seed}").getrandbits  # type: ignore[attr-defined]
