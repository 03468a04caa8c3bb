"""A rank's GPUs: which it sees, which network NCCL takes, and a word if they go unused."""

import contextlib
import os
import socket
from pathlib import Path

import psutil

from nbcluster import nvidia
from nbcluster.protocol.orders import Execute
from nbcluster.protocol.spec import FRAMEWORK_MODULES
from nbcluster.trainer.core import peers

_INTERFACE = "NCCL_SOCKET_IFNAME"
_TO_CHOOSE = "To choose the CPU, start the worker with CUDA_VISIBLE_DEVICES=-1."
_GPU_BUILDS = {
    "tensorflow": ("TensorFlow", "Run `pip install 'tensorflow[and-cuda]'`"),
    "jax": ("JAX", "Run `pip install 'jax[cuda12]'`"),
    "torch": ("PyTorch", "Install a build of PyTorch for CUDA"),
}


def claim(order: Execute) -> None:
    """Before the framework looks for devices."""
    if order.placement.gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(order.placement.gpus)
    # NCCL would take the first interface that it likes, whatever --interface or --host said.
    if not _is_configured() and (name := _interface_of(peers.addresses(order)[order.rank][0])):
        # Without the sign, eth1 would also match eth10.
        os.environ[_INTERFACE] = f"={name}"


def unused(order: Execute, devices: list[str]) -> str | None:
    """A notice, if this rank has been given GPUs that it does not train on."""
    given, host = order.placement.gpus, socket.gethostname()
    framework = FRAMEWORK_MODULES[order.spec.framework][:1]
    used = sum(name.startswith("GPU") for name in devices)
    uses_all = framework == ["torch"] or order.spec.strategy == "none" or used >= len(given or ())
    is_on_a_tpu = order.spec.framework == "tpu" or devices[0].startswith("TPU")
    if not framework or is_on_a_tpu or (used and uses_all):
        return None
    if given:
        title, fix = _GPU_BUILDS[framework[0]]
        result = f"only {used} of its {len(given)} GPUs" if used else "the CPU, not its GPU"
        return (
            f"{title} on {host} uses {result}. {fix} there; `%cluster doctor` checks the driver "
            f"and the libraries. {_TO_CHOOSE}"
        )
    if given is not None:
        return (
            f"A worker on {host} uses the CPU, since other workers have all of the GPUs that it "
            "sees. Start at most one worker for each GPU."
        )
    if nvidia.is_expected():
        return (
            f"The worker on {host} uses the CPU, since CUDA does not offer it that machine's "
            "NVIDIA card. Install the driver; a container or a Slurm job must also ask for GPUs. "
            f"{_TO_CHOOSE}"
        )
    return None


def _is_configured() -> bool:
    """By the worker's variable, or in one of NCCL's files, which the variable would overrule."""
    files = Path(os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf")), Path("/etc/nccl.conf")
    for file in files:
        with contextlib.suppress(OSError, RuntimeError):
            if f"\n{_INTERFACE}=" in f"\n{file.expanduser().read_text(errors='replace')}":
                return True
    return _INTERFACE in os.environ


def _interface_of(host: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == host.partition("%")[0] for entry in addresses):
            # NCCL reads what follows a colon, as in the alias eth0:1, as a port.
            return name.partition(":")[0]
    return None
