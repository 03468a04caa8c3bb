"""Leaving this machine's TPU, which serves one process, to the local worker."""

import sys
import warnings
from typing import Any

import wrapt

from nbcluster.protocol.errors import ClusterWarning


def leave_to_the_worker() -> None:
    """The kernel's JAX then uses the CPU, as for a model that it builds or that comes back."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    if "tpu" in getattr(bridge, "_backends", ()):
        warnings.warn(
            "This kernel's JAX has taken the TPU, so the local worker cannot. Restart the kernel, "
            "and run `%cluster connect` before anything uses JAX.",
            ClusterWarning,
            stacklevel=2,
        )
    else:
        wrapt.register_post_import_hook(_keep_to_the_cpu, "jax")


def _keep_to_the_cpu(jax: Any) -> None:
    # Not through os.environ, which the worker would inherit.
    jax.config.update("jax_platforms", "cpu")
