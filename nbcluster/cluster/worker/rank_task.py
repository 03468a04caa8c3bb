"""A worker's task for one rank of a run: its inputs, its checkpoints and its results."""

import asyncio
import errno
import logging
import shutil
import socket
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from distributed import Worker

from nbcluster import settings
from nbcluster.cluster import logs, transfer
from nbcluster.cluster.worker import watchdog
from nbcluster.cluster.worker.trainer_process import TrainerProcess
from nbcluster.protocol import orders
from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.errors import DISK_ADVICE
from nbcluster.protocol.events import Notice
from nbcluster.protocol.frames import checkpoint_folder
from nbcluster.protocol.spec import Failure, Outcome

logger = logging.getLogger(__name__)

SALVAGE_SECONDS = 10


class RankTask:
    def __init__(
        self,
        worker: Worker,
        blobs: BlobStore,
        order: orders.Prepare,
        trainer: TrainerProcess,
        report: Callable[["RankTask", orders.RankReport], None],
    ) -> None:
        self.order, self.trainer, self.run = order, trainer, order.spec.id
        self._worker, self._blobs, self._report = worker, blobs, partial(report, self)
        # The scheduler's name for it, which differs from its own if that has a host's name.
        self._sender = f"{order.placement.worker} {order.placement.local_rank}"
        self._tasks: set[asyncio.Task[None]] = set()
        self._watches: list[asyncio.Task[None]] = []
        # Checkpoints and results leave in the order in which they were made.
        self._uploading = asyncio.Lock()
        self._has_answered = self._is_over = False
        self._begin(self._fetch())

    def start(self, peers: list[str]) -> None:
        order, limit = self.order, self.order.spec.limits.stall_seconds
        self.trainer.formed_by = self.trainer.formed_by or self.run
        self.trainer.note_cell()
        self.trainer.send(orders.Execute(order.spec, order.placement, peers, order.resumption))
        self._watches = [
            self._begin(self._watch_trainer(limit)),
            self._begin(self._watch_links(peers, limit)),
        ]

    def abort(self, order: orders.Abort) -> None:
        if order.salvage:
            self.trainer.send(order)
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

    def relay(self, report: orders.RankReport) -> None:
        if isinstance(report, orders.Saved):
            self._begin(self._send_checkpoint(report))
        elif isinstance(report, orders.Finished):
            self._has_answered = True
            self._begin(self._send_results(report))
        else:
            self._report(report)

    def trainer_exited(self, obituary: str) -> None:
        if not self._has_answered:
            self.fail(obituary, "loss")

    def _begin(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _finish(self, report: orders.Finished) -> None:
        if not self._is_over:
            self.cancel()
            self._report(report)

    async def _fetch(self) -> None:
        blobs, trainer = self.order.blobs, self.trainer
        try:
            missing = await asyncio.to_thread(self._blobs.missing, blobs)
            room = settings.size("cache") - sum(blob.size for blob in missing)
            # Another rank of this worker is fetching too, and must not lose what it has.
            if self.order.placement.local_ranks == 1 or self.order.resumption is None:
                await asyncio.to_thread(self._blobs.trim, room, blobs)
            write = partial(self._blobs.write, self._sender)
            await transfer.download(self._worker.scheduler, missing, write)
            peer = trainer.address_on(self._worker.ip)
        except Exception as error:
            self._blobs.drop_drafts(self._sender)
            self._transfer_failed("take the inputs", error)
        else:
            self._report(orders.Ready(self.run, peer, trainer.formed_by))

    async def _send_checkpoint(self, saved: orders.Saved) -> None:
        folder = checkpoint_folder(self.trainer.folder, saved.number)
        async with self._uploading:
            try:
                scheduler, read = self._worker.scheduler, BlobStore(folder).read
                await transfer.upload_share(
                    scheduler, self._sender, self.order.attempt, saved, read
                )
            except Exception as error:
                self._report(orders.Unsaved(self.run, saved.number))
                reason = _reason(error, "the scheduler")
                text = f"A checkpoint could not be stored. Training goes on without it: {reason}"
                self._report(orders.Emitted(self.run, [Notice(text)]))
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

    async def _give_up_soon(self) -> None:
        await asyncio.sleep(SALVAGE_SECONDS)
        if not self._has_answered:
            self.fail("The run was aborted.", "echo")

    async def _watch_trainer(self, limit: float) -> None:
        await watchdog.frozen(self.trainer, limit)
        self.trainer.kill(is_frozen=True)
        where = f"Its trainer on {socket.gethostname()}"
        self.fail(f"{where} was frozen for {limit:g} s (nbcluster.stall-timeout).", "loss")

    async def _watch_links(self, peers: list[str], limit: float) -> None:
        rank = await watchdog.unreachable(peers, self.order.placement.rank, limit)
        self.fail(
            f"It could not reach rank {rank} at {peers[rank]} for {limit:g} s "
            "(nbcluster.stall-timeout). Workers must reach one another on any TCP port.",
            "loss",
            [rank],
        )


def _reason(error: Exception, whose: str) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk of {whose} is full. {DISK_ADVICE}"
    return str(error)
