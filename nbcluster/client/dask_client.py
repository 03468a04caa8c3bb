"""What we need of a Dask client, where its own types allow for one that has not started."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from distributed import Client
from distributed.utils import LoopRunner

T = TypeVar("T")


def scheduler_address(client: Client | None) -> str:
    # A client that has lost its scheduler forgets the address.
    return str(client.scheduler.address if client and client.scheduler else "(disconnected)")


def on_its_loop(owner: Client | LoopRunner, work: Coroutine[Any, Any, T]) -> Future[T]:
    loop: Any = owner.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)
