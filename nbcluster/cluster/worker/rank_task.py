"""A worker's task for one rank of a run: its inputs, its checkpoints and its results."""

import asyncio
import contextlib
import errno
import logging
import shutil
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from distributed import Worker
from msgspec.structs import replace

from nbcluster import settings
from nbcluster.cluster import logs, transfer
from nbcluster.cluster.worker import stacks, watchdog
from nbcluster.cluster.worker.fork_servers import ForkServers
from nbcluster.cluster.worker.provisioning import Provisioner
from nbcluster.cluster.worker.recipe import Recipe
from nbcluster.cluster.worker.run_packages import RunPackages
from nbcluster.cluster.worker.spreading import Spreader
from nbcluster.cluster.worker.trainer_pool import TrainerPool
from nbcluster.cluster.worker.trainer_process import TrainerProcess
from nbcluster.protocol import orders
from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.debugging import Locate, Located
from nbcluster.protocol.errors import DISK_ADVICE, ClusterError
from nbcluster.protocol.events import Notice
from nbcluster.protocol.frames import checkpoint_folder
from nbcluster.protocol.spec import Failure, Outcome

logger = logging.getLogger(__name__)

SALVAGE_SECONDS = 10
DISK_SECONDS = 0.5
# For a trainer to say where it is.
LOCATE_SECONDS = 2


class RankTask:
    def __init__(
        self,
        worker: Worker,
        blobs: BlobStore,
        spreader: Spreader,
        provisioner: Provisioner,
        servers: ForkServers,
        pool: TrainerPool,
        order: orders.Prepare,
        report: Callable[["RankTask", orders.RankReport], None],
    ) -> None:
        self.order, self.run = order, order.spec.id
        # Which one depends on the packages, which come first.
        self.trainer: TrainerProcess | None = None
        # A file's time may lag the clock.
        self._pool, self._cache, self._began = pool, provisioner.cache, time.time() - 0.05
        self._servers, self._spreader = servers, spreader
        self._packages = RunPackages(provisioner, order.spec, self._say, self._make_room)
        self._worker, self._blobs, self._report = worker, blobs, partial(report, self)
        # The scheduler's name for it, which differs from its own if that has a host's name.
        self._sender = f"{order.placement.worker} {order.placement.local_rank}"
        self._tasks: set[asyncio.Task[None]] = set()
        self._watches: list[asyncio.Task[None]] = []
        # Checkpoints and results leave in the order in which they were made.
        self._uploading = asyncio.Lock()
        self._has_answered = self._is_over = False
        # What it is doing, while its trainer has no cell.
        self._stage = "getting the notebook's packages"
        self._located = asyncio.Event()
        self._locating: asyncio.Task[None] | None = None
        self._waiting: orders.Waiting | None = None
        self._begin(self._prepare())

    def start(self, peers: list[str]) -> None:
        order, trainer, limit = self.order, self.trainer, self.order.spec.limits.stall_seconds
        assert trainer
        trainer.formed_by = trainer.formed_by or self.run
        trainer.note_cell()
        self._stage = ""
        cell = order.spec, order.placement, peers, order.resumption, order.variables
        trainer.send(orders.Execute(*cell, self._packages.absent(trainer)))
        self._watches = [
            self._begin(self._watch_trainer(trainer, limit)),
            self._begin(self._watch_links(peers, limit)),
            self._begin(self._watch_disk()),
        ]

    def tell(self, order: orders.ToTrainer) -> None:
        if self.trainer:
            self.trainer.send(order)

    def locate(self) -> None:
        if self._stage:
            self._report(Located(self.run, self._stage))
        else:
            self._located.clear()
            self._locating = self._begin(self._locate())

    def abort(self, order: orders.Abort) -> None:
        if self._locating and not self._locating.done():
            # A deadlock's report needs the stack first.
            self._locating.add_done_callback(lambda _: None if self._is_over else self.abort(order))
        elif order.salvage:
            self.tell(order)
            self._begin(self._give_up_soon())
        else:
            self.fail("The run was aborted.", "echo")

    def fail(self, message: str, blame: orders.Blame, unreachable: list[int] | None = None) -> None:
        if blame != "echo" and not self._is_over:
            run, rank = logs.label(self.order.spec), self.order.placement.rank
            logger.warning("Run %s: rank %d failed. %s", run, rank, logs.summary(message))
        outcome = Outcome(failure=Failure("", message))
        self._finish(orders.Finished(self.run, outcome, None, blame, unreachable or []))

    def cancel(self) -> None:
        self._is_over = True
        for task in self._tasks:
            task.cancel()

    def relay(self, report: orders.RankReport | orders.Importing) -> None:
        assert self.trainer
        if isinstance(report, orders.Importing):
            task = self._begin(self._provide(self.trainer, report.package))
            # Whatever becomes of it, the trainer must not be left waiting.
            task.add_done_callback(partial(_answer, self.trainer, report.package))
        elif isinstance(report, orders.Saved):
            self._begin(self._send_checkpoint(self.trainer, report))
        elif isinstance(report, orders.Finished):
            self._has_answered, self._stage = True, "sending the results"
            if self._waiting and self._waiting.is_idle:
                # It is no straggler, however long its results take.
                self._report(replace(self._waiting, is_idle=False))
            self._begin(self._send_results(report))
        else:
            if isinstance(report, Located):
                self._located.set()
            elif isinstance(report, orders.Waiting):
                self._waiting = report
            self._report(report)

    def trainer_exited(self, obituary: str) -> None:
        if not self._has_answered:
            self.fail(
                obituary, "cell" if self.trainer and self.trainer.could_not_import else "loss"
            )

    def _begin(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _finish(self, report: orders.Finished) -> None:
        if not self._is_over:
            self.cancel()
            self._report(report)

    def _say(self, text: str) -> None:
        self._report(orders.Emitted(self.run, [Notice(text)]))

    async def _prepare(self) -> None:
        order, action = self.order, "get the notebook's packages"
        try:
            await self._packages.provide(self._modules_met)
            self.trainer = trainer = await self._pool.take(order, self._packages.provision)
            kind, run = "warm" if trainer.formed_by else "new", logs.label(order.spec)
            logger.info("Run %s: taking rank %d, on a %s trainer", run, order.placement.rank, kind)
            await self._packages.hand_to(trainer)
            action, self._stage = "take the inputs", "fetching the inputs"
            await self._fetch()
            peer = trainer.address_on(self._worker.ip)
        except ClusterError as error:
            self.fail(str(error), "cell")
        except Exception as error:
            self._transfer_failed(action, error)
        else:
            self._stage = "waiting for the other ranks to have the inputs"
            self._report(orders.Ready(self.run, peer, trainer.formed_by))

    async def _modules_met(self) -> set[str]:
        recipe = Recipe.of(self.order, self._packages.folders)
        return await self._servers.modules_met(recipe, self.order.spec.limits.start_seconds)

    async def _fetch(self) -> None:
        missing = await asyncio.to_thread(self._blobs.missing, self.order.blobs)
        coming = sum(blob.size for blob in missing)
        room = settings.size("cache") - coming
        await asyncio.to_thread(self._blobs.trim, room, self.order.all_blobs)
        # The trainer makes a copy of each file.
        copies = sum(file.content.size for file in self.order.spec.files if file.content)
        await self._make_room(coming + copies)
        await self._spreader.fetch(missing, self.order.spec.limits.stall_seconds)

    async def _make_room(self, coming: int) -> None:
        """Whatever has been added or used since this run began is this run's."""
        await asyncio.to_thread(self._blobs.make_room, coming, self.order.all_blobs, self._began)
        await self._cache.trim(self._packages.folders, coming)

    async def _provide(self, trainer: TrainerProcess, package: str) -> orders.Provided | None:
        try:
            return await self._packages.provide_late(trainer, package)
        except Exception as error:
            self._transfer_failed(f"get the package {package}", error)
            return None

    async def _send_checkpoint(self, trainer: TrainerProcess, saved: orders.Saved) -> None:
        folder = checkpoint_folder(trainer.folder, saved.number)
        async with self._uploading:
            try:
                scheduler, read = self._worker.scheduler, BlobStore(folder).read
                await transfer.upload_share(
                    scheduler, self._sender, self.order.attempt, saved, read
                )
            except Exception as error:
                self._report(orders.Unsaved(self.run, saved.number))
                reason = _reason(error, "the scheduler")
                self._say(
                    f"A checkpoint could not be stored. Training goes on without it: {reason}"
                )
                if saved.is_last:
                    self.fail(f"It could not store a checkpoint: {reason}", "loss")
            else:
                self._report(saved)
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _send_results(self, report: orders.Finished) -> None:
        for watch in self._watches:
            watch.cancel()
        async with self._uploading:
            try:
                if blobs := report.outcome.blobs:
                    scheduler = self._worker.scheduler
                    await transfer.upload(scheduler, self._sender, blobs, self._blobs.read)
            except Exception as error:
                self._transfer_failed("send the results", error, "the scheduler")
            else:
                self._finish(report)

    def _transfer_failed(self, action: str, error: Exception, disk: str = "its machine") -> None:
        # Dask's own errors, which are about the connection, have no number.
        is_link = isinstance(error, OSError) and error.errno is None
        message = f"{self._worker.address} could not {action}: {_reason(error, disk)}"
        self.fail(message, "loss" if is_link else "cell")

    async def _locate(self) -> None:
        assert self.trainer
        if not self.trainer.is_forked:
            self._report(Located(self.run, "loading its framework"))
            return
        self.trainer.send(Locate(self.run))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._located.wait(), LOCATE_SECONDS)
        if not self._located.is_set():
            self._report(await stacks.of_silent(self.trainer, self.order.spec))

    async def _give_up_soon(self) -> None:
        await asyncio.sleep(SALVAGE_SECONDS)
        if not self._has_answered:
            self.fail("The run was aborted.", "echo")

    async def _watch_disk(self) -> None:
        """The cell's own files, and its checkpoints, come before the cache."""
        while True:
            await asyncio.sleep(DISK_SECONDS)
            await self._make_room(0)

    async def _watch_trainer(self, trainer: TrainerProcess, limit: float) -> None:
        await watchdog.frozen(trainer, limit)
        place = await stacks.of_silent(trainer, self.order.spec) if trainer.is_forked else None
        stack = f"\nIt was {place.status}:\n{place.stack}" if place and place.stack else ""
        trainer.kill(is_frozen=True)
        frozen = f"Its trainer on {socket.gethostname()} was frozen for {limit:g} s"
        self.fail(f"{frozen} (nbcluster.stall-timeout).{stack.rstrip()}", "loss")

    async def _watch_links(self, peers: list[str], limit: float) -> None:
        rank = await watchdog.unreachable(peers, self.order.placement.rank, limit)
        self.fail(
            f"It could not reach rank {rank} at {peers[rank]} for {limit:g} s "
            "(nbcluster.stall-timeout). Workers must reach one another on any TCP port.",
            "loss",
            [rank],
        )


def _answer(trainer: TrainerProcess, package: str, task: "asyncio.Task[Any]") -> None:
    trainer.send((not task.cancelled() and task.result()) or orders.Provided([package]))


def _reason(error: Exception, whose: str) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk of {whose} is full. {DISK_ADVICE}"
    return str(error)
