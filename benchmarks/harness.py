"""Starting pinned processes and stock Dask clusters for the benchmarks."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

from distributed import Client

import nbcluster

CORES = sorted(os.sched_getaffinity(0))[:2]
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "no_proxy": "*", "CUDA_VISIBLE_DEVICES": ""}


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


def pinned_cluster(stack, hosts=("127.0.0.1", "127.0.0.1"), prefixes=((), ())):
    """Two workers with a core each. The scheduler is on the first one's host."""
    port = free_port()
    address = f"tcp://{hosts[0]}:{port}"

    def listen(host):
        return ["--host", host, "--no-dashboard", "--dashboard-address", f"{host}:0"]

    scheduler = ["dask", "scheduler", "--port", str(port), *listen(hosts[0])]
    processes = [stack.enter_context(python(scheduler))]
    for core, host, prefix in zip(CORES, hosts, prefixes, strict=True):
        worker = ["dask", "worker", address, "--no-nanny", "--nthreads", "1", *listen(host)]
        processes.append(stack.enter_context(python(worker, [core], prefix=prefix)))
    client = stack.enter_context(Client(address, timeout=60))
    client.wait_for_workers(2)
    return stack.enter_context(nbcluster.connect(client)), processes
