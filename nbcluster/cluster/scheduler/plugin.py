"""The scheduler plugin: it does the I/O for `ClusterState`."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Iterator
from typing import Any

from distributed import Scheduler, SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from nbcluster import settings
from nbcluster.cluster import logs, versions
from nbcluster.cluster.scheduler.blob_store import SchedulerBlobs
from nbcluster.cluster.scheduler.debugging import DebuggingHandlers
from nbcluster.cluster.scheduler.instructions import Instruction, Publish, Send
from nbcluster.cluster.scheduler.package_exchange import PackageExchange
from nbcluster.cluster.scheduler.quotas import Quotas
from nbcluster.cluster.scheduler.records import Record, expired
from nbcluster.cluster.scheduler.registration import Registrations
from nbcluster.cluster.scheduler.state import ClusterState
from nbcluster.cluster.scheduler.storing import Storing
from nbcluster.protocol import events, orders
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.controls import Control, Kill, Stop
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.message import Message, decode, encode
from nbcluster.protocol.spec import Blob, RunSpec, blobs_of
from nbcluster.protocol.summary import RecordHead
from nbcluster.protocol.variables import Variables

POLL_SECONDS = 5
EVENTS_PER_POLL = 500
TICK_SECONDS = 0.5


class WorkerStatus(Message, frozen=True):
    address: str
    host: str
    gpus: int
    threads: int
    memory_bytes: int
    run: str | None
    user: str | None
    # Of the whole machine, since Dask's own figures leave out the trainer.
    cpu_percent: float
    memory_used_bytes: int
    # For each GPU: percent busy, bytes used and bytes in all. Empty if they cannot be measured.
    gpu_loads: list[tuple[float | None, int | None, int | None]] = []  # noqa: RUF012


class RunScheduler(SchedulerPlugin):
    name = "nbcluster"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        logs.share_dask_log("scheduler")
        self._scheduler = scheduler
        try:
            settings.check()
            self._state = ClusterState(Quotas.from_settings())
        except ClusterError as error:
            raise ClusterError(f"On the scheduler: {error} Then restart the scheduler.") from None
        self._records: dict[str, Record] = {}
        self._blobs = blobs = SchedulerBlobs(self._needed_blobs, self._state.workers)
        self._storing = storing = Storing(self._records, blobs)
        self._packages = packages = PackageExchange(scheduler, self._state, blobs, self._do)
        # For each busy worker: when it was last seen, and for how many ticks that has stood.
        self._silence: dict[str, tuple[float, int]] = {}
        # Given up for lost, though Dask still lists them. They may come back.
        self._absent: dict[str, float] = {}
        self._registrations = registrations = Registrations()
        for worker in scheduler.workers:
            self.add_worker(scheduler, worker)
        self._chores: set[asyncio.Task[Any]] = set()
        debugging = DebuggingHandlers(scheduler, self._records, self._do)
        for handler in (
            *(self.join, self.leave, self.workers, self.summaries, self.head, self.submit),
            *(self.control, self.events, self.curves, self.checkpoint, self.claimed),
            *(self.enlist, registrations.refusals),
            *(packages.lacking, packages.unarchived, packages.wanted, packages.offer),
            packages.archives,
            *(storing.can_store, storing.next_checkpoint, storing.stored),
            *(debugging.prompt, debugging.answer, debugging.stacks, debugging.examine),
            *(blobs.missing, self.undertake, self.route, blobs.read, blobs.write),
        ):
            scheduler.handlers[f"nbcluster_{handler.__name__}"] = handler
        scheduler.stream_handlers["nbcluster_report"] = self.report
        self._ticker = PeriodicCallback(self._tick, TICK_SECONDS * 1000)
        self._ticker.start()

    async def close(self) -> None:
        self._ticker.stop()
        await self._storing.close()
        self._blobs.close()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._registrations.expect(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._registrations.forget(worker)
        self._blobs.release(worker)
        self._do(self._state.worker_left(worker))

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.leave(client)

    def join(self, kernel: str, warm_up: bytes) -> None:
        self._do(self._state.kernel_joined(kernel, decode(warm_up, orders.WarmUp | None)))

    def leave(self, kernel: str) -> None:
        self._blobs.release(kernel)
        self._do(self._state.kernel_left(kernel))

    async def workers(self) -> bytes:
        await self._registrations.settled()
        statuses = []
        for address, joined in self._state.workers.items():
            if worker := self._scheduler.workers.get(address):
                run = self._state.run_on(address)
                statuses.append(
                    WorkerStatus(
                        address,
                        joined.host,
                        len(joined.gpus),
                        worker.nthreads,
                        joined.memory_bytes,
                        run.spec.name if run else None,
                        run.spec.user if run else None,
                        *worker.metrics.get("nbcluster", (0, 0)),
                    )
                )
        return encode(statuses)

    def summaries(self) -> bytes:
        return encode([record.summary(self._state.kernels) for record in self._records.values()])

    def head(self, run: str) -> bytes | None:
        record = self._records.get(run)
        return encode(RecordHead(record.run.spec)) if record else None

    def submit(self, spec: bytes, variables: bytes, checkpoint: bytes) -> str | None:
        """Queue a run, or return the reason not to."""
        run: RunSpec = decode(spec, RunSpec)
        self._blobs.hold(run.kernel, [])
        self._blobs.hold(f"{run.kernel} checkpoint", [])
        begins_at = decode(checkpoint, Checkpoint | None)
        try:
            todo = self._state.submit(run, decode(variables, Variables), begins_at)
        except ClusterError as error:
            return str(error)
        self._records[run.id] = Record(self._state.runs[run.id])
        self._do(todo)
        return None

    def control(self, run: str, control: bytes) -> None:
        told, record = decode(control, Control), self._records.get(run)
        if record and isinstance(told, Stop) and told.with_sweep:
            self._state.halt_sweep(record.run.spec, told.by)
        if record and isinstance(told, Kill):
            # Nobody will come for it.
            record.is_claimed = True
        self._do(self._state.control(run, told))

    def enlist(self, worker: str, packages: versions.Versions, joined: bytes) -> None:
        # Dask lists a worker under its host's number, and may have lost it meanwhile.
        address = self._scheduler.coerce_address(worker)
        if address not in self._scheduler.workers:
            return
        # A notebook can connect only if it fits the scheduler, so the worker then fits it too.
        if reasons := versions.misfit(packages, versions.installed()):
            self._registrations.refuse(address, reasons)
        else:
            self.report(address, joined)
            self._registrations.forget(address)

    def report(self, worker: str, report: bytes, **kwargs: Any) -> None:
        message = decode(report, orders.Report)
        run = self._state.run_on(worker)
        before = run.checkpoint if run else None
        todo = self._state.report(worker, message)
        if run and run.checkpoint is not before:
            drafts = self._blobs.forget_drafts(run.id, message.report.number)
            self._start(self._blobs.discard([*drafts, *(before.blobs if before else [])]))
        elif run and isinstance(unsaved := getattr(message, "report", None), orders.Unsaved):
            self._start(self._blobs.discard(self._blobs.give_up(run.id, unsaved.number)))
        self._do(todo)

    async def undertake(self, run: str, attempt: int, number: int, blobs: bytes) -> bytes:
        """A gang that was given up for lost must not speak for the one that followed."""

        def is_current() -> bool:
            live = self._state.runs.get(run)
            return bool(live and live.attempt and live.attempt.number == attempt)

        return await self._blobs.undertake(run, number, blobs, is_current)

    def route(self, worker: str, blobs: bytes) -> bytes:
        address = self._scheduler.coerce_address(worker)
        return encode(self._blobs.sources.route(address, decode(blobs, list[Blob])))

    async def events(
        self, run: str, since: int, wait: bool = True
    ) -> tuple[int, list[bytes], bool] | None:
        """A new cursor, the events since the old one, and whether those have been thinned.

        With `wait`, it waits a while for one if there is none yet.
        """
        record = self._records.get(run)
        if record is None:
            return None
        if wait and record.log.end <= since:
            record.grew.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(record.grew.wait(), POLL_SECONDS)
        record.followed_at = time.monotonic()
        return *record.log.read(since, EVENTS_PER_POLL), since < record.log.thinned_until

    def curves(self, cursors: dict[str, int]) -> dict[str, tuple[int, list[bytes]]]:
        """For each run, a new cursor and its Scalars since the old one. It never waits."""
        held = self._records.keys() & cursors.keys()
        return {
            run: self._records[run].log.read(cursors[run], EVENTS_PER_POLL, only_points=True)
            for run in held
        }

    def checkpoint(self, run: str, kernel: str, hold: bool) -> bytes:
        """The run's latest. With `hold`, its model stays until the kernel asks again."""
        record = self._records.get(run)
        latest = record.run.checkpoint if record else None
        model = latest.model if latest and hold else None
        self._start(self._blobs.discard(self._blobs.hold(f"{kernel} {run}", blobs_of(model, []))))
        return encode(latest)

    async def claimed(self, run: str) -> None:
        """A kernel has the run's results, so its blobs can go."""
        if (record := self._records.get(run)) and record.end:
            record.is_claimed = True
        await self._blobs.trim()

    def _needed_blobs(self) -> Iterator[Blob]:
        for record in self._records.values():
            yield from record.needed_blobs
        yield from self._packages.needed_blobs()
        yield from self._storing.needed_blobs()

    def _tick(self) -> None:
        self._drop_silent_workers()
        self._do(self._state.tick())
        for key, record in self._records.items():
            if record.is_forsaken(self._state.kernels):
                self._do(self._state.control(key, Stop(by="The scheduler, for lack of a kernel,")))
        if keys := expired(self._records):
            for key in keys:
                del self._records[key]
                self._storing.forget(key)
            self._start(self._blobs.trim())

    def _drop_silent_workers(self) -> None:
        """By ticks and not by the clock, so that waking from sleep does not lose them all."""
        before, self._silence = self._silence, {}
        for run in list(self._state.runs.values()):
            limit = run.spec.limits.stall_seconds
            for address in run.gang[:]:
                worker = self._scheduler.workers.get(address)
                seen = worker.last_seen if worker else 0
                last, ticks = before.get(address, (seen, 0))
                self._silence[address] = seen, (ticks := ticks + 1 if last == seen else 0)
                if ticks * TICK_SECONDS > limit:
                    how = f"was silent for {limit:g} s: it is frozen, or its link is cut"
                    self._do(self._state.worker_left(address, how))
                    self._absent[address] = seen
        for address, seen in list(self._absent.items()):
            worker = self._scheduler.workers.get(address)
            if worker is None or worker.last_seen != seen:
                del self._absent[address]
                self._do([Send(address, orders.Rejoin())])

    def _start(self, chore: Coroutine[Any, Any, Any]) -> None:
        self._chores.add(task := asyncio.create_task(chore))
        task.add_done_callback(self._chores.discard)

    def _do(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Send(worker, order):
                    message = {"op": "nbcluster_order", "order": encode(order)}
                    if worker in self._scheduler.stream_comms:
                        self._scheduler.worker_send(worker, message)
                case Publish(run, event):
                    self._records[run].add(event)
                    if passed_over := self._storing.note(self._records[run], event):
                        self._start(self._blobs.discard(passed_over))
                    if isinstance(event, events.Ended | events.Formed):
                        self._start(self._blobs.discard(self._blobs.forget_drafts(run)))
