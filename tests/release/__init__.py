"""What has been released must keep working. These tests permit additions, and nothing else."""

from pathlib import Path

import yaml

FROZEN = Path(__file__).parent / "v0_1_0"
# A log folder with a stored run of format 1.
STORED = Path(__file__).parent / "stored-run-1"
# The same, with a checkpoint of format 3.
SHARDED = Path(__file__).parent / "sharded-run-3"
# The first again, from Keras on other back ends. Their checkpoints are of format 2.
ON_BACKEND = {name: STORED.with_name(f"keras-{name}-run-2") for name in ("jax", "torch")}
SURFACE = yaml.safe_load((FROZEN / "surface.yaml").read_text())
JAX_SHARDED = SHARDED.with_name("jax-run-3")
