"""A scheduler or a worker that a launcher starts: `python -m nbcluster.launch.node`.

Its orders are the first line of its input, since they hold a key that a command line would show
to every user. Any later line stops it. The end of its input does not: runs outlive a lost
notebook, and `Limits` ends the scheduler, whose workers then follow.
"""

import os
import shutil
import signal
import subprocess
import sys

import msgspec
from distributed import Nanny, Scheduler, Worker
from distributed.utils import get_ip, get_ip_interface

from nbcluster.client.connect.sidecar import announce
from nbcluster.launch.bare import bundle
from nbcluster.launch.node.lifecycle import new_scheduler, new_worker, run, started
from nbcluster.launch.node.limits import Limits
from nbcluster.launch.node.orders import READY, BeScheduler, BeWorker

CLOSE_SECONDS = 10
JOIN_SECONDS = 90


def _scheduler_host(orders: BeScheduler) -> str:
    if orders.interface:
        return str(get_ip_interface(orders.interface))
    return os.environ["SSH_CONNECTION"].split()[2] if orders.at_ssh_address else get_ip()


def _node(orders: BeScheduler | BeWorker) -> Scheduler | Worker | Nanny:
    tls = {"protocol": "tls", "security": orders.keys.security()}
    if isinstance(orders, BeWorker):
        where = {"name": orders.name, "interface": orders.interface}
        return new_worker(orders.scheduler, Nanny, death_timeout=JOIN_SECONDS, **where, **tls)
    limits, host = Limits(orders.time, orders.idle), _scheduler_host(orders)
    # Other accounts of a login node could read its pages.
    node = new_scheduler(Scheduler, pages=[], host=host, port=orders.port, plugins=[limits], **tls)
    node.handlers["nbcluster_source"] = bundle.source
    return node


async def _serve(orders: BeScheduler | BeWorker) -> None:
    async with started(node := _node(orders), CLOSE_SECONDS) as finished:
        announce(node.address)
        await finished()


def _await_stop() -> str | None:
    if _read_line():
        return "the notebook has told it to"
    # Nobody reads our output now, and the nanny could not start a worker after a failed write.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    return None


def _read_line() -> bytes:
    # Unbuffered: a thread that holds the lock of `sys.stdin` crashes the interpreter's exit.
    with open(0, "rb", buffering=0, closefd=False) as stream:
        return stream.readline()


def main() -> None:
    print(f"\n{READY}", flush=True)
    if not (line := _read_line()).strip():
        return
    orders = msgspec.json.decode(line, type=BeScheduler | BeWorker)
    try:
        run(_serve(orders), [signal.SIGTERM], _await_stop)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"{error} ({error.__cause__})" if error.__cause__ else str(error))
    finally:
        if isinstance(orders, BeScheduler) and orders.last_command:
            subprocess.run(orders.last_command, check=False)
        if isinstance(orders, BeScheduler) and orders.folder:
            shutil.rmtree(orders.folder, ignore_errors=True)


if __name__ == "__main__":
    main()
