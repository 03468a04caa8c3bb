"""The three things that a cloud launch's container can be."""

import asyncio
import base64
import contextlib
import os
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

import dask.config
import msgspec
from distributed import Scheduler, Security, Worker
from distributed.core import rpc

from nbcluster.launch.container import HEALTH_PORT, HOST_VARIABLE, KEYS_VARIABLE, PORT, TOLD_TO_STOP
from nbcluster.launch.node import HTTP_ADDRESS, Keys
from nbcluster.launch.node.limits import Limits

FIRST_ANSWER_SECONDS, SILENCE_SECONDS, _POLL_SECONDS = 1800, 120, 2


async def serve(role: str, *arguments: str) -> int:
    roles: dict[str, Callable[..., Coroutine[Any, Any, None]]]
    roles = {"scheduler": _scheduler, "worker": _worker, "keeper": _keeper}
    acting = asyncio.create_task(roles[role](_take_security(), *arguments))
    # Not the loop's own kind of handler, which the worker's plugin could not put off.
    loop = asyncio.get_running_loop()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(acting.cancel))
    try:
        await acting
    except asyncio.CancelledError:
        return TOLD_TO_STOP
    return 0


def _take_security() -> Security:
    # Taken out, so that a cell that prints its environment does not save the key in a notebook.
    packed = base64.b64decode(os.environ.pop(KEYS_VARIABLE))
    return msgspec.json.decode(packed, type=Keys).security()


async def _scheduler(security: Security, seconds: str, idle: str) -> None:
    # The operator wants an HTTP port, and TLS does not guard it.
    dask.config.set({"distributed.scheduler.http.routes": ["distributed.http.health"]})
    scheduler = Scheduler(
        protocol="tls",
        port=PORT,
        security=security,
        dashboard=False,
        dashboard_address=f":{HEALTH_PORT}",
        plugins=[Limits(int(seconds), int(idle))],
    )
    await _live(scheduler)


async def _worker(security: Security, scheduler: str, join_seconds: str = "0") -> None:
    worker = Worker(
        scheduler,
        name=os.environ.get("DASK_WORKER_NAME"),
        # Dask would take the address that leads to the scheduler, whose name may not resolve yet.
        host=os.environ.get(HOST_VARIABLE),
        security=security,
        dashboard_address=HTTP_ADDRESS,
        # Dask's memory limit would count the worker, which holds little, and not its trainers.
        memory_limit=0,
        death_timeout=int(join_seconds) or None,
    )
    await _live(worker)


async def _live(node: Any) -> None:
    try:
        await node
        await node.finished()
    except asyncio.CancelledError:
        await node.close()
        raise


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
                    return
                deadline = time.monotonic() + SILENCE_SECONDS
            await asyncio.sleep(_POLL_SECONDS)
