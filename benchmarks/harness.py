"""Starting pinned processes and stock Dask clusters for the benchmarks."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

from distributed import Client

import nbcluster
from nbcluster.cluster.worker.devices import visible_gpus

CORES = sorted(os.sched_getaffinity(0))[:2]
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "no_proxy": "*", "CUDA_VISIBLE_DEVICES": ""}


class Seat(NamedTuple):
    """Where a worker runs, and its rivals in their turn."""

    cores: list[int]
    gpu: str = ""
    host: str = "127.0.0.1"
    prefix: tuple[str, ...] = ()

    @property
    def variables(self):
        return {"CUDA_VISIBLE_DEVICES": self.gpu, "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


ONE_CORE_EACH = [Seat([core]) for core in CORES]


def all_seats():
    gpus, cores = visible_gpus(), sorted(os.sched_getaffinity(0))
    return [
        Seat(cores[i :: len(gpus)] or cores, gpu) for i, gpu in enumerate(gpus)
    ] or ONE_CORE_EACH


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def python(arguments, cores=CORES, environment=None, prefix=()):
    command = [
        *prefix,
        "taskset",
        "-c",
        ",".join(map(str, cores)),
        sys.executable,
        "-m",
        *arguments,
    ]
    with subprocess.Popen(
        command,
        env=os.environ | QUIET | (environment or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def pinned_cluster(stack, seats=ONE_CORE_EACH):
    """A worker on each seat. The scheduler is on the first one's host."""
    port = free_port()
    address = f"tcp://{seats[0].host}:{port}"

    def listen(host):
        return ["--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0"]

    scheduler = ["dask", "scheduler", "--port", str(port), *listen(seats[0].host)]
    processes = [stack.enter_context(python(scheduler))]
    for seat in seats:
        worker = ["dask", "worker", address, "--no-nanny", "--nthreads", "1", *listen(seat.host)]
        processes.append(
            stack.enter_context(python(worker, seat.cores, seat.variables, seat.prefix))
        )
    client = stack.enter_context(Client(address, timeout=60))
    client.wait_for_workers(len(seats))
    return stack.enter_context(nbcluster.connect(client)), processes
