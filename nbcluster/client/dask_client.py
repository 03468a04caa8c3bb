"""What we need of a Dask client, where its own types allow for one that has not started."""

import asyncio
import contextlib
import warnings
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from distributed import Client
from distributed.utils import LoopRunner

from nbcluster import settings

T = TypeVar("T")
# On Windows, only a wait that ends can be interrupted.
POLL_SECONDS = 0.1


class PromptClient(Client):
    """Dask limits the wait for a connection, but not for the greeting that follows it."""

    async def _ensure_connected(self, timeout: float | None = None) -> None:  # noqa: ASYNC109
        # Of all that it compares, only its own versions matter to us. We check Python's ourselves.
        warnings.filterwarnings("ignore", r"(?s)Mismatched versions found(?!.*\| d(ask|istrib))")
        connecting = super()._ensure_connected(timeout)  # type: ignore[no-untyped-call]
        await asyncio.wait_for(connecting, timeout and 2 * timeout)


def scheduler_address(client: Client | None) -> str:
    # A client that has lost its scheduler forgets the address.
    return str(client.scheduler.address if client and client.scheduler else "(disconnected)")


def on_its_loop(owner: Client | LoopRunner, work: Coroutine[Any, Any, T]) -> Future[T]:
    loop: Any = owner.loop
    return asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)


def in_time(client: Client, call: Callable[[], Any], setting: str = "silence-timeout") -> Any:
    """Call one of the client's methods, which by themselves wait for ever. Raises TimeoutError."""

    async def limited() -> Any:
        return await asyncio.wait_for(call(), seconds)

    seconds = settings.seconds(setting)
    future = on_its_loop(client, limited())
    try:
        while not wait([future], POLL_SECONDS).done:
            if client.status == "closed":
                raise ConnectionError("the connection is closed")
        return future.result()
    finally:
        future.cancel()


def close(client: Client) -> None:
    """A frozen scheduler does not answer the goodbye, which is no reason to fail."""
    with contextlib.suppress(OSError):
        client.close(timeout=settings.seconds("connect-timeout"))
