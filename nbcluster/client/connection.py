"""Our calls to a scheduler, over a Dask client. Any thread may make them."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import CancelledError, wait
from typing import Any, TypeVar

from distributed import Client

from nbcluster import settings
from nbcluster.client import preflight
from nbcluster.cluster import transfer
from nbcluster.cluster.scheduler import RunScheduler, WorkerStatus
from nbcluster.cluster.worker import TrainerSupervisor
from nbcluster.protocol.blobs import Bytes, Span
from nbcluster.protocol.commands import Command
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Event
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.spec import Blob, RunSpec

T = TypeVar("T")


class SchedulerLostError(ClusterError):
    """The scheduler has stopped answering."""


class Connection:
    def __init__(self, client: Any) -> None:
        self.client = client
        self.kernel: str = client.id
        self.address: str = client.scheduler.address
        preflight.check(client)
        client.register_plugin(RunScheduler())
        client.register_plugin(TrainerSupervisor())
        self._call("join", kernel=self.kernel)

    def leave(self) -> None:
        self._call("leave", kernel=self.kernel)

    def workers(self) -> list[WorkerStatus]:
        statuses: list[WorkerStatus] = decode(self._call("workers"), list[WorkerStatus])
        return statuses

    def submit(self, spec: RunSpec) -> None:
        if refusal := self._call("submit", spec=encode(spec)):
            raise ClusterError(refusal)

    def command(self, run: str, command: Command) -> None:
        self._call("command", run=run, command=encode(command))

    def events(self, run: str, since: int) -> list[Event]:
        return [decode(event, Event) for event in self._call("events", run=run, since=since)]

    def claimed(self, run: str) -> None:
        self._call("claimed", run=run)

    def upload(
        self,
        blobs: list[Blob],
        read: Callable[[list[Span]], bytes],
        on_progress: transfer.OnProgress,
    ) -> None:
        """`on_progress` is called in the caller's thread, whose output belongs to the cell."""
        latest: list[tuple[int, int]] = []

        def note(sent: int, total: int) -> None:
            latest[:] = [(sent, total)]

        def show() -> None:
            if latest:
                on_progress(*latest[0])

        self._run(transfer.upload(_Rpc(self.client), self.kernel, blobs, read, note), show)

    def download(self, blobs: Iterable[Blob], write: Callable[[list[Span], Bytes], object]) -> None:
        self._run(transfer.download(_Rpc(self.client), blobs, write))

    def _call(self, handler: str, **arguments: Any) -> Any:
        return self._run(getattr(_Rpc(self.client), f"nbcluster_{handler}")(**arguments))

    def _run(self, work: Coroutine[Any, Any, T], tick: Callable[[], None] = lambda: None) -> T:
        lost = SchedulerLostError(
            f"The scheduler at {self.address} is not answering. Check that it is still running, "
            "then `%cluster connect` again."
        )
        if self.client.status != "running":
            work.close()
            raise lost
        future = asyncio.run_coroutine_threadsafe(work, self.client.loop.asyncio_loop)
        try:
            while not wait([future], timeout=0.1).done:
                if self.client.status != "running":
                    raise lost
                tick()
            tick()
            return future.result()
        except (_UnreachableError, CancelledError):
            raise lost from None
        finally:
            future.cancel()


class _UnreachableError(Exception):
    pass


class _Rpc:
    """The scheduler's handlers, with a limit on how long each may stay silent."""

    def __init__(self, client: Client) -> None:
        self._scheduler = client.scheduler

    def __getattr__(self, handler: str) -> Callable[..., Coroutine[Any, Any, Any]]:
        async def call(**arguments: Any) -> Any:
            limit = settings.seconds("silence-timeout")
            try:
                return await asyncio.wait_for(getattr(self._scheduler, handler)(**arguments), limit)
            except OSError as error:
                # Dask's own have no number; one with a number was raised by the handler.
                if error.errno is None or isinstance(error, ConnectionError):
                    raise _UnreachableError from error
                raise ClusterError(f"The scheduler could not do it: {error}") from None

        return call
