"""A scheduler or a worker that a launcher starts: `python -m nbcluster.launch.node`.

Its orders are the first line of its input, since they hold a key that a command line would show
to every user. Any later line stops it. The end of its input does not: runs outlive a lost
notebook, and `Limits` ends the scheduler, whose workers then follow.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from typing import Any

import dask.config
import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from distributed import Nanny, Scheduler, Security
from distributed.utils import get_ip, get_ip_interface

from nbcluster.client.connect.cluster_file import ClusterFile
from nbcluster.launch.node.limits import Limits

MODULE = "nbcluster.launch.node"
# What it prints, among whatever else a login script does.
READY = "nbcluster awaits its orders"
UP = "nbcluster is up at "
# Dask always opens a port for plain HTTP.
HTTP_ADDRESS = "127.0.0.1:0"
CLOSE_SECONDS = 10
JOIN_SECONDS = 90


class Keys(msgspec.Struct, frozen=True):
    """One self-signed pair for every role, made for one launch."""

    certificate: str
    key: str

    @classmethod
    def temporary(cls) -> "Keys":
        made: Any = ClusterFile.create("", "").security()
        return cls(made.tls_ca_file, made.tls_worker_key)

    def cluster_file(self, address: str) -> ClusterFile:
        key: Any = serialization.load_pem_private_key(self.key.encode(), None)
        certificate = x509.load_pem_x509_certificate(self.certificate.encode())
        return ClusterFile(address, address, certificate, key)

    def security(self) -> Security:
        pairs: dict[str, str] = {}
        for role in ("client", "scheduler", "worker"):
            pairs |= {f"tls_{role}_cert": self.certificate, f"tls_{role}_key": self.key}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **pairs)

    def __repr__(self) -> str:
        return "Keys(...)"


class BeScheduler(msgspec.Struct, frozen=True, tag=True):
    keys: Keys
    time: int
    idle: int
    # It listens on `interface`, else where SSH reached it, else on the default route's address.
    interface: str | None
    at_ssh_address: bool = False
    port: int = 0
    # What it runs and deletes in the end, since the kernel may be gone by then.
    last_command: tuple[str, ...] = ()
    folder: str | None = None


class BeWorker(msgspec.Struct, frozen=True, tag=True):
    keys: Keys
    scheduler: str
    name: str
    interface: str | None


def line_of(orders: BeScheduler | BeWorker) -> str:
    return msgspec.json.encode(orders).decode() + "\n"


def _scheduler_host(orders: BeScheduler) -> str:
    if orders.interface:
        return str(get_ip_interface(orders.interface))
    return os.environ["SSH_CONNECTION"].split()[2] if orders.at_ssh_address else get_ip()


def _node(orders: BeScheduler | BeWorker) -> Scheduler | Nanny:
    common: dict[str, Any] = {
        "protocol": "tls",
        "security": orders.keys.security(),
        "dashboard": False,
        "dashboard_address": HTTP_ADDRESS,
    }
    if isinstance(orders, BeScheduler):
        # Other accounts of a login node could read its pages.
        dask.config.set({"distributed.scheduler.http.routes": []})
        limits = Limits(orders.time, orders.idle)
        return Scheduler(host=_scheduler_host(orders), port=orders.port, plugins=[limits], **common)
    # Dask's memory limit would count the worker, which holds little, and not its trainers.
    return Nanny(
        orders.scheduler,
        name=orders.name,
        interface=orders.interface,
        memory_limit=0,
        death_timeout=JOIN_SECONDS,
        **common,
    )


def _await_stop(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    if _read_line():
        loop.call_soon_threadsafe(stop.set)
        return
    # Nobody reads our output now, and the nanny could not start a worker after a failed write.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _read_line() -> bytes:
    # Unbuffered: a thread that holds the lock of `sys.stdin` crashes the interpreter's exit.
    with open(0, "rb", buffering=0, closefd=False) as stream:
        return stream.readline()


async def _live(node: Any) -> None:
    await node
    print(f"\n{UP}{node.address}", flush=True)
    await node.finished()


async def _serve(orders: BeScheduler | BeWorker) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    threading.Thread(target=_await_stop, args=(loop, stop), daemon=True).start()
    node = _node(orders)
    living, stopping = asyncio.create_task(_live(node)), asyncio.create_task(stop.wait())
    await asyncio.wait([living, stopping], return_when=asyncio.FIRST_COMPLETED)
    if living.done():
        living.result()
    # A worker that is still starting cannot be closed, but it ends with this process.
    living.cancel()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(node.close(), CLOSE_SECONDS)


def main() -> None:
    print(f"\n{READY}", flush=True)
    if not (line := _read_line()).strip():
        return
    orders = msgspec.json.decode(line, type=BeScheduler | BeWorker)
    try:
        asyncio.run(_serve(orders))
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"{error} ({error.__cause__})" if error.__cause__ else str(error))
    finally:
        if isinstance(orders, BeScheduler) and orders.last_command:
            subprocess.run(orders.last_command, check=False)
        if isinstance(orders, BeScheduler) and orders.folder:
            shutil.rmtree(orders.folder, ignore_errors=True)
