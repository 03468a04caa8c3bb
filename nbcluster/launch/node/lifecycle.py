"""Building, starting and closing a scheduler or a worker in this process."""

import asyncio
import contextlib
import logging
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import Any

import dask.config
from distributed import Nanny, Scheduler, Worker
from distributed.core import Status

from nbcluster.cluster.releases import OldClientNotice

LOOPBACK = "127.0.0.1"
_HTTP: dict[str, Any] = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}

logger = logging.getLogger(__name__)


class _WithoutHttp:
    """Dask always opens an HTTP port, which TLS does not guard, even with its dashboard off.
    Loopback would not do: on a shared machine it is open to every account."""

    def start_http_server(self, *arguments: Any, **keywords: Any) -> None:
        pass


class TlsOnlyScheduler(_WithoutHttp, Scheduler):
    pass


class TlsOnlyWorker(_WithoutHttp, Worker):
    # So the worker plugin leaves the signal alone, and hands its run over as it is torn down.
    closes_on_sigterm = True


def new_scheduler(
    kind: type[Scheduler] = Scheduler, *, pages: list[str] | None = None, **options: Any
) -> Scheduler:
    """`pages` limits what its HTTP port serves. The options are Dask's."""
    if pages is not None:
        dask.config.set({"distributed.scheduler.http.routes": pages})
    options["plugins"] = [OldClientNotice(), *options.get("plugins", ())]
    return kind(**_HTTP | options)


def new_worker(
    scheduler: str, kind: type[Worker | Nanny] = Worker, **options: Any
) -> Worker | Nanny:
    # Dask's memory limit would count the worker, which holds little, and not its trainers.
    options.setdefault("memory_limit", 0)
    return kind(scheduler, **_HTTP | options)


@contextlib.asynccontextmanager
async def started(
    node: Scheduler | Worker | Nanny, close_seconds: float | None = None
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Gives a function that waits for the node to end by itself."""
    role = "scheduler" if isinstance(node, Scheduler) else "worker"
    try:
        await node
        logger.info("Started a %s at %s", role, node.address)
        yield node.finished
    finally:
        if node.status not in (Status.failed, Status.closed):
            try:
                await asyncio.wait_for(node.close(), close_seconds)
            except TimeoutError:
                # One that is still starting cannot be closed, but it ends with this process.
                logger.warning("The %s had not closed after %s s", role, close_seconds)
        logger.info("The %s has ended", role)


def run(
    role: Coroutine[Any, Any, None],
    signals: Sequence[signal.Signals] = (),
    watch: Callable[[], str | None] = lambda: None,
    *,
    twice_kills: bool = False,
) -> bool:
    """Run until `role` ends or is told to stop, which cancels it. Returns whether it was told.

    A signal tells it, and so does `watch`, which blocks in a thread, if it returns a reason.
    """
    _log_with_dask()
    reasons: list[str] = []

    async def main() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(role)

        def stop(reason: str) -> None:
            reasons.append(reason)
            if len(reasons) == 1:
                logger.info("Stopping: %s", reason)
                task.cancel()

        def tell(reason: str | None) -> None:
            if reason and not loop.is_closed():
                loop.call_soon_threadsafe(stop, reason)

        def on_signal(number: int, frame: object) -> None:
            for each in signals if twice_kills else ():
                signal.signal(each, signal.SIG_DFL)
            tell(f"it got {signal.Signals(number).name}")

        # Not the loop's own kind of handler, which the worker's plugin could not put off.
        for number in signals:
            restore.callback(signal.signal, number, signal.signal(number, on_signal))
        threading.Thread(target=lambda: tell(watch()), daemon=True).start()
        with contextlib.suppress(asyncio.CancelledError):
            await task

    with contextlib.ExitStack() as restore:
        asyncio.run(main())
    return bool(reasons)


def _log_with_dask() -> None:
    """To standard error in Dask's format, unless the operator has configured our logger."""
    ours = logging.getLogger("nbcluster")
    if not ours.hasHandlers():
        ours.handlers = list(logging.getLogger("distributed").handlers) or [logging.StreamHandler()]
    ours.setLevel(ours.level or logging.INFO)
