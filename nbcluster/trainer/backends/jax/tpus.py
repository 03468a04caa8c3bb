"""Taking a TPU, which serves one process on each host, and only with all the hosts of its slice."""

import contextlib
import os
import re
import socket
import time
from pathlib import Path

import psutil

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import Execute
from nbcluster.trainer.core import peers

# An earlier gang's trainer has been killed, and may still be letting go.
RELEASE_SECONDS = 20
CHIP = re.compile(r"/dev/(accel|vfio/)\d+")
_INSTALL = "Run `pip install 'jax[tpu]'` there; `%cluster doctor` shows each worker's devices."


def claim(order: Execute) -> None:
    """Before JAX looks for devices."""
    size, hosts = order.placement.tpu_hosts, [host for host, _ in peers.addresses(order)]
    if size is None:
        return
    if len(set(hosts)) < len(hosts):
        raise ClusterError(
            "A TPU serves one process at a time, but two of the run's workers are on one host. "
            "Start one worker on each TPU host."
        )
    if size not in (0, len(hosts)):
        raise ClusterError(
            f"The TPU slice of {socket.gethostname()} works only with all of its {size} hosts, "
            f"but the run has {len(hosts)}. Use `-n {size}`, on a cluster of one slice."
        )
    if size > 1 and os.environ.get("TPU_WORKER_HOSTNAMES", "").count(",") != size - 1:
        # Any order will do: the chips find their places by themselves.
        os.environ.update(TPU_WORKER_HOSTNAMES=",".join(hosts), TPU_WORKER_ID=str(order.rank))
    deadline = time.monotonic() + RELEASE_SECONDS
    while holder := _holder():
        if time.monotonic() > deadline:
            raise ClusterError(
                f"The TPU of {socket.gethostname()} serves one process at a time, and {holder} has "
                "it. End that. If it is this notebook's kernel, restart it, and run `%cluster "
                "connect` before anything uses JAX."
            )
        time.sleep(0.2)


def require(order: Execute, platform: str) -> None:
    if order.spec.strategy == "tpu" and platform != "tpu":
        fix = "Leave out --strategy." if order.placement.tpu_hosts is None else _INSTALL
        raise ClusterError(
            f"--strategy tpu needs a TPU, but JAX finds none on {socket.gethostname()}. {fix}"
        )


def unused(order: Execute, device: str) -> str | None:
    """A notice, if this rank has a TPU that it does not train on."""
    if order.placement.tpu_hosts is None or device.startswith("TPU"):
        return None
    return (
        f"JAX on {socket.gethostname()} does not use that machine's TPU. {_INSTALL} To choose the "
        "CPU, start the worker with JAX_PLATFORMS=cpu."
    )


def _holder() -> str | None:
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            opened = (os.path.realpath(link) for link in Path(f"/proc/{process.pid}/fd").iterdir())
            if process.pid != os.getpid() and any(map(CHIP.fullmatch, opened)):
                is_kernel = any("ipykernel" in word for word in process.cmdline())
                return f"process {process.pid} ({'a kernel' if is_kernel else process.name()})"
    return None
