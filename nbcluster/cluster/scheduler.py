"""The scheduler plugin: it does the I/O for `ClusterState`, and holds event logs and blobs."""

import asyncio
import contextlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from nbcluster import settings
from nbcluster.cluster.state import AbortLater, ClusterState, Instruction, Publish, Send
from nbcluster.protocol.blobs import BlobStore, Bytes, Span
from nbcluster.protocol.commands import Command
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Ended
from nbcluster.protocol.message import Message, decode, encode
from nbcluster.protocol.orders import Report
from nbcluster.protocol.spec import Blob, RunSpec

POLL_SECONDS = 5
EVENTS_PER_POLL = 500


class WorkerStatus(Message, frozen=True):
    address: str
    host: str
    gpus: int
    threads: int
    memory_bytes: int
    run: str | None
    # Of the whole machine, since Dask's own figures leave out the trainer.
    cpu_percent: float
    memory_used_bytes: int


@dataclass
class EventLog:
    """An event's number is its index."""

    events: list[bytes] = field(default_factory=list)
    grew: asyncio.Event = field(default_factory=asyncio.Event)
    # Its results, until the kernel has fetched them.
    unclaimed: list[Blob] = field(default_factory=list)
    kernel: str = ""


class RunScheduler(SchedulerPlugin):
    """Handlers run on the scheduler's event loop, so disk work goes to a thread."""

    name = "nbcluster"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._state = ClusterState()
        self._logs: dict[str, EventLog] = {}
        # Blobs that a kernel is sending for a run that it has yet to submit.
        self._promised: dict[str, list[Blob]] = {}
        self._folder = tempfile.TemporaryDirectory(
            prefix="nbcluster-", dir=settings.scratch_folder()
        )
        self._blobs = BlobStore(Path(self._folder.name))
        self._trimming = asyncio.Lock()
        for handler in (
            self.join,
            self.leave,
            self.workers,
            self.submit,
            self.command,
            self.events,
            self.claimed,
            self.missing,
            self.read,
            self.write,
        ):
            scheduler.handlers[f"nbcluster_{handler.__name__}"] = handler
        scheduler.stream_handlers["nbcluster_report"] = self.report

    async def close(self) -> None:
        self._folder.cleanup()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._forget_sender(worker)
        self._do(self._state.worker_left(worker))

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.leave(client)

    def join(self, kernel: str) -> None:
        self._do(self._state.kernel_joined(kernel))

    def leave(self, kernel: str) -> None:
        self._forget_sender(kernel)
        self._do(self._state.kernel_left(kernel))

    def workers(self) -> bytes:
        statuses = []
        for address, joined in self._state.workers.items():
            if worker := self._scheduler.workers.get(address):
                run = self._state.run_on(address)
                statuses.append(
                    WorkerStatus(
                        address,
                        joined.host,
                        joined.gpus,
                        worker.nthreads,
                        joined.memory_bytes,
                        run.spec.name if run else None,
                        *worker.metrics.get("nbcluster", (0, 0)),
                    )
                )
        return encode(statuses)

    def submit(self, spec: bytes) -> str | None:
        """Queue a run, or return the reason not to."""
        run: RunSpec = decode(spec, RunSpec)
        self._promised.pop(run.kernel, None)
        try:
            todo = self._state.submit(run)
        except ClusterError as error:
            return str(error)
        self._logs[run.id] = EventLog(kernel=run.kernel)
        self._do(todo)
        return None

    def command(self, run: str, command: bytes) -> None:
        self._do(self._state.command(run, decode(command, Command)))

    def report(self, worker: str, report: bytes, **kwargs: Any) -> None:
        self._do(self._state.report(worker, decode(report, Report)))

    async def events(self, run: str, since: int) -> list[bytes]:
        """The events from number `since` on. Waits a while for one if there is none yet."""
        log = self._logs[run]
        if len(log.events) <= since:
            log.grew.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(log.grew.wait(), POLL_SECONDS)
        return log.events[since : since + EVENTS_PER_POLL]

    async def claimed(self, run: str) -> None:
        """The kernel has the run's results, so old blobs and logs can go."""
        self._logs[run].unclaimed = []
        ended = [key for key in self._logs if key not in self._state.runs]
        for key in ended[: -settings.get("runs-kept")]:
            del self._logs[key]
        async with self._trimming:
            keep = [blob for blobs in self._promised.values() for blob in blobs]
            keep += [blob for live in self._state.runs.values() for blob in live.spec.blobs]
            for log in self._logs.values():
                keep += log.unclaimed if log.kernel in self._state.kernels else []
            await asyncio.to_thread(self._blobs.trim, settings.size("cache"), keep)

    async def missing(self, sender: str, blobs: bytes) -> bytes:
        wanted = decode(blobs, list[Blob])
        async with self._trimming:
            self._promised[sender] = wanted
            return encode(await asyncio.to_thread(self._blobs.missing, wanted))

    async def read(self, spans: bytes) -> bytes:
        return await asyncio.to_thread(self._blobs.read, decode(spans, list[Span]))

    async def write(self, sender: str, spans: bytes, data: Bytes) -> None:
        await asyncio.to_thread(self._blobs.write, sender, decode(spans, list[Span]), data)

    def _forget_sender(self, sender: str) -> None:
        if self._promised.pop(sender, None):
            self._blobs.drop_drafts(sender)

    def _do(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Send(worker, order):
                    message = {"op": "nbcluster_order", "order": encode(order)}
                    if worker in self._scheduler.stream_comms:
                        self._scheduler.worker_send(worker, message)
                case Publish(run, event):
                    log = self._logs[run]
                    log.events.append(encode(event))
                    if isinstance(event, Ended):
                        log.unclaimed = event.outcome.blobs
                    log.grew.set()
                case AbortLater(run):
                    grace = settings.seconds("failure-grace")
                    asyncio.get_running_loop().call_later(grace, self._abort, run)

    def _abort(self, run: str) -> None:
        self._do(self._state.abort(run))
