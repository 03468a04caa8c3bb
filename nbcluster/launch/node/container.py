"""The three things that a cloud launch's container can be.

A worker has no nanny, so the notice that a Spot machine gives reaches the worker itself. The
service does the restarting.
"""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

from distributed import Security
from distributed.core import rpc

from nbcluster.launch.node.lifecycle import new_scheduler, new_worker, run, started
from nbcluster.launch.node.limits import Limits
from nbcluster.launch.node.orders import Keys

KEYS_VARIABLE, HOST_VARIABLE = "NBCLUSTER_KEYS", "NBCLUSTER_HOST"
HIDDEN = "(a TLS key made for this launch)"
PORT, HEALTH_PORT = 8786, 8787
FIRST_ANSWER_SECONDS, SILENCE_SECONDS, _POLL_SECONDS = 1800, 120, 2

logger = logging.getLogger(__name__)


def serve(role: str, *arguments: str) -> bool:
    """Returns whether it was told to stop."""
    roles: dict[str, Callable[..., Coroutine[Any, Any, None]]]
    roles = {"scheduler": _scheduler, "worker": _worker, "keeper": _keeper}
    # Taken out, so that a cell that prints its environment does not save the key in a notebook.
    security = Keys.unpack(os.environ.pop(KEYS_VARIABLE)).security()
    return run(roles[role](security, *arguments), [signal.SIGTERM])


async def _scheduler(security: Security, seconds: str, idle: str) -> None:
    scheduler = new_scheduler(
        protocol="tls",
        port=PORT,
        security=security,
        # The operator wants an HTTP port, and TLS does not guard it.
        pages=["distributed.http.health"],
        dashboard_address=f":{HEALTH_PORT}",
        plugins=[Limits(int(seconds), int(idle))],
    )
    async with started(scheduler) as finished:
        await finished()


async def _worker(security: Security, scheduler: str, join_seconds: str = "0") -> None:
    worker = new_worker(
        scheduler,
        name=os.environ.get("DASK_WORKER_NAME"),
        # Dask would take the address that leads to the scheduler, whose name may not resolve yet.
        host=os.environ.get(HOST_VARIABLE),
        security=security,
        death_timeout=int(join_seconds) or None,
    )
    async with started(worker) as finished:
        await finished()


async def _keeper(security: Security, scheduler: str) -> None:
    """Ends when the first scheduler does. Its Job then ends, and takes the cluster with it.

    It is no Dask client, since the scheduler would count that as a notebook.
    """
    first, deadline = None, time.monotonic() + FIRST_ANSWER_SECONDS
    trust = security.get_connection_args("client")
    async with rpc(scheduler, connection_args=trust, timeout=_POLL_SECONDS) as remote:
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                answer = await asyncio.wait_for(remote.identity(n_workers=0), SILENCE_SECONDS)
                if answer["id"] != (first := first or answer["id"]):
                    logger.info("Ending the launch: its scheduler has restarted")
                    return
                deadline = time.monotonic() + SILENCE_SECONDS
            await asyncio.sleep(_POLL_SECONDS)
    logger.info("Ending the launch: its scheduler does not answer")
