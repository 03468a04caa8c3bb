"""Leaving this machine's GPU memory to the trainers that run on it."""

import os
import sys
import warnings

from nbcluster.cluster.worker.devices import gpu_memory
from nbcluster.protocol.errors import ClusterWarning

_ONLY_AS_NEEDED = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def take_only_as_needed() -> None:
    """TensorFlow and JAX would take most of it at once, as for a model that comes back."""
    for name in _ONLY_AS_NEEDED.keys() - os.environ.keys():
        # Not through os.environ, where it would pass for the user's choice and go with a cell.
        os.putenv(name, _ONLY_AS_NEEDED[name])


def give_back() -> None:
    """What PyTorch holds for tensors that are gone. TensorFlow has no such call."""
    cuda = sys.modules.get("torch.cuda")
    if cuda and cuda.is_initialized():
        cuda.empty_cache()


def warn_if_taken(gpus: list[str]) -> None:
    give_back()
    for gpu, (used, total) in gpu_memory().items() if gpus else ():
        if gpu in gpus and used > total / 2:
            warnings.warn(
                f"{used / total:.0%} of the memory of {gpu[:12]} is taken already, so training may "
                "run out. If this kernel used TensorFlow before `%load_ext nbcluster`, restart it "
                "and load nbcluster first. Otherwise `nvidia-smi` shows who has the memory.",
                ClusterWarning,
                stacklevel=2,
            )
