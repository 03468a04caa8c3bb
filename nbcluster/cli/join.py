"""`nbcluster join`."""

import asyncio
import sys
from pathlib import Path

from distributed.comm.addressing import get_address_host
from distributed.core import rpc
from distributed.utils import get_ip

from nbcluster import settings
from nbcluster.cli.foreground import run_in_foreground, say
from nbcluster.client.connect.cluster_file import ClusterFile, read_cluster_file
from nbcluster.client.connect.dialing import explain, was_refused
from nbcluster.cluster import versions
from nbcluster.launch.node.lifecycle import TlsOnlyWorker, new_worker, started
from nbcluster.protocol.errors import WINDOWS_ADVICE, ClusterError

# A Spot machine's notice. The worker plugin checkpoints its run as it is torn down.
CLOSE_SECONDS = 15
RETRY_SECONDS = 1
# Dask would try for ever if the scheduler went away just as the worker started.
REGISTER_SECONDS = 60


def join(path: Path, host: str | None, port: int) -> None:
    if sys.platform == "win32":
        raise ClusterError(f"A worker cannot train on Windows. {WINDOWS_ADVICE}")
    settings.check()
    run_in_foreground(_stay_joined(read_cluster_file(path), host, port))


async def _stay_joined(file: ClusterFile, host: str | None, port: int) -> None:
    """A Dask worker cannot connect twice, so each stay in the cluster gets a new one."""
    while True:
        _check_versions(await _await_scheduler(file))
        await _work(file, host or get_ip(get_address_host(file.address)), port)
        await asyncio.sleep(RETRY_SECONDS)


async def _await_scheduler(file: ClusterFile) -> versions.Versions:
    trust, said = file.security().get_connection_args("worker"), False
    timeout = settings.seconds("connect-timeout")
    while True:
        try:
            async with rpc(file.address, timeout=timeout, connection_args=trust) as scheduler:
                asking = scheduler.versions(packages=versions.PACKAGES)
                return versions.read(await asyncio.wait_for(asking, 2 * timeout))
        except OSError as error:
            if was_refused(error):
                raise ClusterError(explain(file, error)) from None
            if not said:
                say(f"{explain(file, error)} Waiting for it.")
                said = True
        await asyncio.sleep(RETRY_SECONDS)


async def _work(file: ClusterFile, host: str, port: int) -> None:
    options = {"host": host, "port": port, "death_timeout": REGISTER_SECONDS}
    worker = new_worker(file.address, TlsOnlyWorker, security=file.security(), **options)
    try:
        async with started(worker, CLOSE_SECONDS) as finished:
            say(f"Joined {file.address} as {worker.address}. Ctrl-C leaves.")
            try:
                await finished()
            except asyncio.CancelledError:
                say("Leaving the cluster.")
                raise
            say("Lost the scheduler.")
    except (TimeoutError, RuntimeError) as error:
        cause = error.__cause__ or error
        if not worker.listeners and isinstance(cause, OSError):
            raise ClusterError(
                f"Cannot listen on {host}, port {port}: {cause.strerror}. Check --host and --port."
            ) from None
        say(f"Could not join ({cause}). Trying again.")


def _check_versions(schedulers: versions.Versions) -> None:
    if reasons := versions.misfit(versions.installed(), schedulers):
        raise ClusterError(f"This machine does not fit the cluster. {reasons}")
