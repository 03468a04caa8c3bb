"""What we need of a Dask client, where its own types allow for one that has not started."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from distributed import Client

T = TypeVar("T")


def scheduler_address(client: Client) -> str:
    # A client that has lost its scheduler forgets the address.
    return str(client.scheduler.address if client.scheduler else "(disconnected)")


def on_its_loop(client: Client, work: Coroutine[Any, Any, T]) -> Future[T]:
    loop: Any = client.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)
