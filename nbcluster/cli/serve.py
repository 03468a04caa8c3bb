"""`nbcluster serve`."""

import errno
import ipaddress
import re
import shlex
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import dask.config
from distributed import Scheduler, SchedulerPlugin
from distributed.comm.addressing import get_address_host_port, parse_host_port, unparse_host_port
from distributed.protocol.pickle import dumps
from distributed.utils import get_ip

from nbcluster import settings
from nbcluster.cli.foreground import run_in_foreground, say
from nbcluster.client.connect.cluster_file import ClusterFile, read_cluster_file
from nbcluster.client.connect.wrong_port import DEFAULT_PORT
from nbcluster.cluster.releases import ReleaseGuard
from nbcluster.cluster.scheduler.plugin import RunScheduler
from nbcluster.cluster.scheduler.quotas import Quotas
from nbcluster.cluster.worker.plugin import TrainerSupervisor
from nbcluster.launch.node.lifecycle import TlsOnlyScheduler, new_scheduler, started
from nbcluster.protocol.errors import ClusterError

# A frozen worker never answers its goodbye.
CLOSE_SECONDS = 15
_EVERY_INTERFACE = ("0.0.0.0", "::")


class _Announcer(SchedulerPlugin):
    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        say(f"The worker {worker} joined; there are {len(scheduler.workers)}.")

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        say(f"The worker {worker} left; there are {len(scheduler.workers)}.")


def serve(
    path: Path, host: str | None, port: int | None, advertise: str | None, limits: Mapping[str, Any]
) -> None:
    settings.check()
    dask.config.set({f"nbcluster.limits.{name}": value for name, value in limits.items() if value})
    run_in_foreground(_serve(path, host, port, advertise))
    say("Stopped. The workers wait for it to be served again.")


async def _serve(path: Path, host: str | None, port: int | None, advertise: str | None) -> None:
    quotas = Quotas.from_settings()
    earlier = _earlier_file(path)
    file = earlier or ClusterFile.create("", "")
    host, port = _where_to_listen(earlier, host, port)
    public = _host_and_port(advertise, "--advertise") if advertise else None

    async with _listening(file, host, port) as scheduler:
        await _add_plugins(scheduler)
        listen = _tls(host, scheduler.port)
        if public:
            address = _tls(public[0], public[1] or scheduler.port)
        elif listen == file.listen:
            address = file.address
        else:
            address = scheduler.address if host in _EVERY_INTERFACE else listen
        file = replace(file, address=address, listen=listen)
        if file != earlier or _others_can_read(path):
            file.write(path)
        click.echo(_instructions(path, file, earlier, quotas))
        await scheduler.finished()


def _earlier_file(path: Path) -> ClusterFile | None:
    if not path.exists():
        return None
    try:
        return read_cluster_file(path)
    except ClusterError as error:
        raise ClusterError(
            f"{error}\nIt was left as it is. For a new cluster, give a name that is not taken."
        ) from None


def _others_can_read(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o077)


def _where_to_listen(
    earlier: ClusterFile | None, host: str | None, port: int | None
) -> tuple[str, int]:
    old_host, old_port = get_address_host_port(earlier.listen) if earlier else (None, DEFAULT_PORT)
    if host:
        host, written_port = _host_and_port(host, "--host")
        port = written_port if port is None else port
    return host or old_host or get_ip(), old_port if port is None else port


def _host_and_port(text: str, flag: str) -> tuple[str, int | None]:
    bare = text.strip().removeprefix("tls://").rstrip("/")
    try:
        # An IPv6 address is often written without its brackets.
        return str(ipaddress.ip_address(bare)), None
    except ValueError:
        if re.fullmatch(r"([\w.-]+|\[[\w:%]+\])(:\d{1,5})?", bare):
            host, port = parse_host_port(bare, 0)
            if port < 2**16:
                return host, port or None
    raise ClusterError(f"{flag} takes a host name or IP address, not {text!r}.")


def _tls(host: str, port: int) -> str:
    return f"tls://{unparse_host_port(host, port)}"


@asynccontextmanager
async def _listening(file: ClusterFile, host: str, port: int) -> AsyncIterator[Scheduler]:
    scheduler = new_scheduler(
        TlsOnlyScheduler, host=_tls(host, port), security=file.security(), plugins=[_Announcer()]
    )
    try:
        async with started(scheduler, CLOSE_SECONDS):
            yield scheduler
    except RuntimeError as error:
        if not isinstance(cause := error.__cause__, OSError):
            raise
        fix = {
            errno.EADDRINUSE: "Is it being served already? If not, choose another --port.",
            errno.EACCES: "Choose a --port above 1023.",
        }.get(cause.errno or 0, "Give one of this machine's addresses with --host.")
        where = unparse_host_port(host, port)
        raise ClusterError(f"Cannot listen on {where}: {cause.strerror}. {fix}") from None


async def _add_plugins(scheduler: Scheduler) -> None:
    """A notebook would add them too, but `nbcluster status` may come before the first one."""
    runs, supervisor = RunScheduler(), ReleaseGuard(TrainerSupervisor())
    await scheduler.register_scheduler_plugin(dumps(runs), runs.name, idempotent=True)
    await scheduler.register_worker_plugin(
        None, dumps(supervisor), supervisor.name, idempotent=True
    )


def _is_loopback(host: str) -> bool:
    """On Debian and Ubuntu, the machine's own name often stands for 127.0.1.1."""
    try:
        found = socket.getaddrinfo(host, None)
    except OSError:
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _instructions(
    path: Path, file: ClusterFile, earlier: ClusterFile | None, quotas: Quotas
) -> str:
    news = f"Wrote {path}. Whoever has it can run code on this cluster."
    if earlier:
        news = f"Copies of {path} are still valid."
        if earlier.address != file.address:
            news = f"The address in {path} has changed, so hand the file out again."
    if _is_loopback(get_address_host_port(file.address)[0]):
        news += " Other machines cannot reach this address; --host chooses another."
    name = shlex.quote(path.name)
    return (
        f"Serving at {file.address}. Ctrl-C stops it.\n{quotas}.\n{news}\n\n"
        f"  On each machine that is to train:  nbcluster join {name}\n"
        f"  In each notebook:                  %cluster connect {name}\n"
    )
