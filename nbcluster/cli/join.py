"""`nbcluster join`."""

import asyncio
from pathlib import Path

from distributed import Worker
from distributed.comm.addressing import get_address_host
from distributed.core import rpc
from distributed.utils import get_ip

from nbcluster import settings
from nbcluster.cli.nodes import TlsOnlyWorker, quiet_dask, say, told_to_stop
from nbcluster.client.connect.cluster_file import ClusterFile, read_cluster_file
from nbcluster.client.connect.dialing import explain, was_refused
from nbcluster.cluster import versions
from nbcluster.protocol.errors import ClusterError

# A Spot machine's notice. The worker plugin checkpoints its run as it is torn down.
CLOSE_SECONDS = 15
RETRY_SECONDS = 1
# Dask would try for ever if the scheduler went away just as the worker started.
REGISTER_SECONDS = 60


def join(path: Path, host: str | None, port: int) -> None:
    quiet_dask()
    asyncio.run(_Member(read_cluster_file(path), host, port).run())


class _Member:
    """A Dask worker cannot connect twice, so each stay in the cluster gets a new one."""

    def __init__(self, file: ClusterFile, host: str | None, port: int) -> None:
        self._file, self._host, self._port = file, host, port
        self._security = file.security()
        self._worker: Worker | None = None

    async def run(self) -> None:
        working = asyncio.create_task(self._stay_joined())
        await asyncio.wait([working, told_to_stop()], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        working.cancel()
        if self._worker:
            say("Leaving the cluster.")
            try:
                await asyncio.wait_for(self._worker.close(), CLOSE_SECONDS)
            except TimeoutError:
                say(f"The worker had not closed after {CLOSE_SECONDS} s.")

    async def _stay_joined(self) -> None:
        while True:
            _check_versions(await self._await_scheduler())
            if worker := await self._start():
                say(f"Joined {self._file.address} as {worker.address}. Ctrl-C leaves.")
                await worker.finished()
                say("Lost the scheduler.")
            self._worker = None
            await asyncio.sleep(RETRY_SECONDS)

    async def _await_scheduler(self) -> versions.Versions:
        arguments, said = self._security.get_connection_args("worker"), False
        timeout = settings.seconds("connect-timeout")
        while True:
            try:
                async with rpc(
                    self._file.address, timeout=timeout, connection_args=arguments
                ) as scheduler:
                    asking = scheduler.versions(packages=versions.PACKAGES)
                    return versions.read(await asyncio.wait_for(asking, 2 * timeout))
            except OSError as error:
                if was_refused(error):
                    raise ClusterError(explain(self._file, error)) from None
                if not said:
                    say(f"{explain(self._file, error)} Waiting for it.")
                    said = True
            await asyncio.sleep(RETRY_SECONDS)

    async def _start(self) -> Worker | None:
        host = self._host or get_ip(get_address_host(self._file.address))
        self._worker = worker = TlsOnlyWorker(
            self._file.address,
            security=self._security,
            host=host,
            port=self._port,
            death_timeout=REGISTER_SECONDS,
            # The trainer is another process, which Dask's limit would not count.
            memory_limit=0,
        )
        try:
            await worker
        except (TimeoutError, RuntimeError) as error:
            cause = error.__cause__ or error
            if not worker.listeners and isinstance(cause, OSError):
                raise ClusterError(
                    f"Cannot listen on {host}, port {self._port}: {cause.strerror}. Check --host "
                    "and --port."
                ) from None
            say(f"Could not join ({cause}). Trying again.")
            return None
        return worker


def _check_versions(schedulers: versions.Versions) -> None:
    if reasons := versions.misfit(versions.installed(), schedulers):
        raise ClusterError(f"This machine does not fit the cluster. {reasons}")
