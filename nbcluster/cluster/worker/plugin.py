"""The worker plugin: it caches blobs and supervises trainers, and never unpickles user values."""

import asyncio
import logging
import signal
import socket
import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from distributed import Worker, WorkerPlugin
from distributed.utils_comm import retry

from nbcluster.cluster import logs, versions
from nbcluster.cluster.worker.devices import tpu_hosts, visible_gpus
from nbcluster.cluster.worker.fork_servers import ForkServers
from nbcluster.cluster.worker.load import LoadMeter
from nbcluster.cluster.worker.provisioning import Provisioner
from nbcluster.cluster.worker.rank_task import RankTask
from nbcluster.cluster.worker.recipe import Recipe
from nbcluster.cluster.worker.spreading import Spreader
from nbcluster.cluster.worker.trainer_pool import TrainerPool
from nbcluster.cluster.worker.trainer_process import TrainerProcess
from nbcluster.protocol import orders
from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.debugging import Answer, Examine, Examined, Locate
from nbcluster.protocol.message import decode, encode

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_FRAMES_GONE = (
    "its frames are gone. They last until a later run needs their trainer, and for at most "
    "nbcluster.prompt-timeout. Run the cell again"
)


class TrainerSupervisor(WorkerPlugin):
    name = "nbcluster"
    idempotent = True

    async def setup(self, worker: Worker) -> None:
        logs.share_dask_log("worker")
        self._worker = worker
        self._folder = tempfile.TemporaryDirectory(prefix="nbcluster-", dir=worker.local_directory)
        self._blobs = BlobStore(Path(self._folder.name, "blobs"))
        gpus, hosts = await asyncio.to_thread(visible_gpus), tpu_hosts()
        self._servers = ForkServers(Path(self._folder.name), self._blobs.folder)
        self._pool = TrainerPool(self._start_trainer, has_gpus=bool(gpus) or hosts is not None)
        packages = Path(self._folder.name, "packages")
        self._spreader = spreader = Spreader(worker, self._blobs)
        self._provisioner = Provisioner(
            worker, self._blobs, spreader, packages, has_gpus=bool(gpus)
        )
        worker.handlers["nbcluster_serve"] = spreader.serve
        worker.handlers["nbcluster_lacking"] = self._provisioner.lacking
        worker.handlers["nbcluster_examine"] = self._examine
        # By rank, all of one run.
        self._tasks: dict[int, RankTask] = {}
        memory = psutil.virtual_memory().total
        self._joined = orders.Joined(socket.gethostname(), gpus, memory, hosts)
        worker.stream_handlers["nbcluster_order"] = self._obey
        worker.metrics["nbcluster"] = LoadMeter(gpus)
        if not getattr(worker, "closes_on_sigterm", False):
            self._put_off_sigterm()
        # A call, not a report, so that whoever waits for this plugin then finds the worker listed.
        enlist = partial(
            worker.scheduler.nbcluster_enlist,
            worker=worker.contact_address,
            packages=await asyncio.to_thread(versions.installed),
            joined=encode(self._joined),
        )
        await retry(enlist, count=3, delay_min=0.5, delay_max=2, operation="enlisting")

    async def teardown(self, worker: Worker) -> None:
        await self._hand_over()
        self._drop_tasks()
        await asyncio.gather(self._pool.close(), self._servers.close())
        self._folder.cleanup()

    def _put_off_sigterm(self) -> None:
        """Hand the run over first, then do whatever the signal would have done."""
        if threading.current_thread() is not threading.main_thread():
            return
        loop, previous = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)

        async def leave() -> None:
            await self._hand_over()
            signal.raise_signal(signal.SIGTERM)

        def on_sigterm(*_: object) -> None:
            signal.signal(signal.SIGTERM, previous)
            asyncio.run_coroutine_threadsafe(leave(), loop)

        signal.signal(signal.SIGTERM, on_sigterm)

    async def _hand_over(self) -> None:
        logger.info("Leaving. Ranks that may save a checkpoint first: %d", len(self._tasks))
        self._servers.rest()
        self._report(orders.Leaving())
        for _ in range(int(orders.NOTICE_SECONDS / _POLL_SECONDS)):
            if not self._tasks or self._worker.batched_stream.closed():
                return
            await asyncio.sleep(_POLL_SECONDS)

    def _report(self, report: orders.Report) -> None:
        self._worker.batched_send({"op": "nbcluster_report", "report": encode(report)})

    def _obey(self, order: bytes, **kwargs: Any) -> None:
        message = decode(order, orders.Order)
        tasks = [task for task in self._tasks.values() if task.run == getattr(message, "run", 0)]
        match message:
            case orders.Prepare():
                self._prepare(message)
            case orders.Start():
                for task in tasks:
                    task.start(message.peers)
            case orders.ApplyControl() | orders.Regroup() | orders.Stored() if (
                self._tasks.get(0) in tasks
            ):
                self._tasks[0].tell(message)
            case orders.Abort(rank=rank) if self._tasks.get(rank) in tasks:
                self._tasks[rank].abort(message)
            case Answer(rank=rank) if self._tasks.get(rank) in tasks:
                self._tasks[rank].tell(message)
            case Locate():
                for task in tasks:
                    task.locate()
            case orders.Retire():
                self._retire(message)
            case orders.Rejoin():
                logger.warning("The scheduler had given this worker up for lost. Joining again")
                self._drop_tasks()
                self._report(self._joined)
            case orders.WarmUp(framework, variables):
                self._servers.warm_up(Recipe(framework, variables, {}))
            case orders.Rest():
                self._servers.rest()

    def _retire(self, order: orders.Retire) -> None:
        busy = [task.trainer for task in self._tasks.values()]
        for trainer in self._pool.of_kernel(order.kernel, order.gang):
            if (cell := self._pool.failed_cells.get(trainer)) and cell.run == order.spare:
                self._pool.retire_after_post_mortem(trainer)
            elif trainer not in busy:
                self._pool.retire(trainer)

    async def _examine(self, order: bytes) -> bytes:
        asked: Examine = decode(order, Examine)
        cell = self._pool.failed_cell(asked.run, asked.rank)
        gone = Examined(asked.run, problem=_FRAMES_GONE)
        return encode(await cell.examine(asked) if cell else gone)

    def _prepare(self, order: orders.Prepare) -> None:
        if earlier := self._tasks.get(order.placement.rank):
            earlier.cancel()
        self._tasks[order.placement.rank] = RankTask(
            *(self._worker, self._blobs, self._spreader, self._provisioner, self._servers),
            *(self._pool, order, self._report_for),
        )

    def _report_for(self, task: RankTask, report: orders.RankReport) -> None:
        self._report(orders.FromRank(task.order.placement.rank, report))
        if isinstance(report, orders.Finished):
            del self._tasks[task.order.placement.rank]
            if report.keeps_frames and task.trainer:
                self._pool.keep_frames(task.trainer, task.order)
            if report.tally is None and task.trainer:
                self._pool.retire_after_post_mortem(task.trainer)

    def _drop_tasks(self) -> None:
        while self._tasks:
            _, task = self._tasks.popitem()
            task.cancel()
            if task.trainer:
                self._pool.retire(task.trainer)

    async def _start_trainer(self, recipe: Recipe) -> TrainerProcess:
        server, scratch = await self._servers.get(recipe), Path(self._folder.name)
        return TrainerProcess(recipe, self._servers, server, scratch, self._relay, self._exited)

    def _task_of(self, trainer: TrainerProcess) -> RankTask | None:
        return next((task for task in self._tasks.values() if task.trainer is trainer), None)

    def _relay(self, trainer: TrainerProcess, report: Any) -> None:
        if isinstance(report, Examined):
            if cell := self._pool.failed_cells.get(trainer):
                cell.note(report)
        elif (task := self._task_of(trainer)) and task.run == report.run:
            task.relay(report)
        elif isinstance(report, orders.Importing):
            # From a thread that has outlived its cell.
            trainer.send(orders.Provided([report.package]))

    def _exited(self, trainer: TrainerProcess, obituary: str) -> None:
        self._pool.forget(trainer)
        if task := self._task_of(trainer):
            task.trainer_exited(obituary)
