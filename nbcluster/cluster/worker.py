"""The worker plugin: it caches blobs and supervises trainers, and never unpickles user values."""

import asyncio
import socket
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from distributed import Worker, WorkerPlugin
from distributed.comm.addressing import unparse_host_port

from nbcluster import settings
from nbcluster.cluster import transfer
from nbcluster.cluster.devices import visible_gpus
from nbcluster.cluster.trainer_process import TrainerProcess
from nbcluster.protocol import orders
from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.spec import Failure, Outcome

SPARE_DELAY_SECONDS = 10
SALVAGE_SECONDS = 10


@dataclass
class Assignment:
    order: orders.Prepare
    trainer: TrainerProcess
    fetching: "asyncio.Task[None] | None" = None
    has_answered: bool = False

    @property
    def run(self) -> str:
        return self.order.spec.id


class TrainerSupervisor(WorkerPlugin):
    name = "nbcluster"
    idempotent = True

    async def setup(self, worker: Worker) -> None:
        self._worker = worker
        self._folder = tempfile.TemporaryDirectory(prefix="nbcluster-", dir=worker.local_directory)
        self._blobs = BlobStore(Path(self._folder.name, "blobs"))
        self._gpus = len(await asyncio.to_thread(visible_gpus))
        self._alive: set[TrainerProcess] = set()
        # Trainers that belong to a gang, least recently used first.
        self._warm: list[TrainerProcess] = []
        # Importing TensorFlow takes seconds, so one trainer does it ahead of need.
        self._spare: TrainerProcess | None = None
        self._spare_timer: asyncio.TimerHandle | None = None
        self._resting = True
        self._current: Assignment | None = None
        worker.stream_handlers["nbcluster_order"] = self._obey
        worker.metrics["nbcluster"] = _machine_load
        self._report(orders.Joined(socket.gethostname(), self._gpus, psutil.virtual_memory().total))

    async def teardown(self, worker: Worker) -> None:
        self._resting = True
        for trainer in self._alive:
            trainer.kill()
        await asyncio.gather(*(trainer.task for trainer in self._alive), return_exceptions=True)
        self._folder.cleanup()

    def _report(self, report: orders.Report) -> None:
        self._worker.batched_send({"op": "nbcluster_report", "report": encode(report)})

    def _obey(self, order: bytes, **kwargs: Any) -> None:
        current = self._current
        match decode(order, orders.Order):
            case orders.Prepare() as prepare:
                self._current = current = Assignment(prepare, self._trainer_for(prepare))
                current.fetching = asyncio.create_task(self._fetch(current))
            case orders.Start(run, peers) if current and current.run == run:
                current.trainer.formed_by = current.trainer.formed_by or run
                current.trainer.send(orders.Execute(current.order.spec, current.order.rank, peers))
            case orders.Steer(run) as steer if current and current.run == run:
                current.trainer.send(steer)
            case orders.Abort(run, salvage) as abort if current and current.run == run:
                if salvage:
                    current.trainer.send(abort)
                    asyncio.get_running_loop().call_later(SALVAGE_SECONDS, self._give_up, current)
                else:
                    self._abort(current)
            case orders.Retire(kernel, gang):
                for trainer in list(self._warm):
                    if trainer.kernel == kernel and gang in (None, trainer.gang):
                        self._retire(trainer)
                if gang:
                    self._keep_a_spare()
            case orders.WarmUp():
                self._resting = False
                self._keep_a_spare()
            case orders.Rest():
                self._resting = True
                if self._spare:
                    self._retire(self._spare)

    def _give_up(self, assignment: Assignment) -> None:
        if assignment is self._current and not assignment.has_answered:
            self._abort(assignment)

    def _abort(self, assignment: Assignment) -> None:
        self._retire(assignment.trainer)
        self._fail(assignment, "The run was aborted.", collateral=True)

    def _spawn(self) -> TrainerProcess:
        scratch = Path(self._folder.name)
        trainer = TrainerProcess(scratch, self._blobs.folder, self._relay, self._exited)
        self._alive.add(trainer)
        return trainer

    def _keep_a_spare(self) -> None:
        # Not during a run, whose cores the import would take.
        if self._spare is None and self._current is None and not self._resting:
            self._spare = self._spawn()

    def _trainer_for(self, order: orders.Prepare) -> TrainerProcess:
        trainer = next((warm for warm in self._warm if warm.gang == order.gang), None)
        if trainer and order.fresh and trainer.formed_by:
            self._retire(trainer)
            trainer = None
        if trainer:
            self._warm.remove(trainer)
        else:
            trainer, self._spare = self._spare or self._spawn(), None
            trainer.kernel, trainer.gang = order.spec.kernel, order.gang
        self._warm.append(trainer)
        # An idle trainer would hold on to its GPU memory.
        room = 1 if self._gpus else max(1, settings.get("idle-trainers"))
        for stale in self._warm[:-room]:
            self._retire(stale)
        return trainer

    def _retire(self, trainer: TrainerProcess) -> None:
        if trainer in self._warm:
            self._warm.remove(trainer)
        if trainer is self._spare:
            self._spare = None
        trainer.kill()

    async def _fetch(self, assignment: Assignment) -> None:
        blobs, trainer = assignment.order.spec.blobs, assignment.trainer
        try:
            missing = await asyncio.to_thread(self._blobs.missing, blobs)
            room = settings.size("cache") - sum(blob.size for blob in missing)
            await asyncio.to_thread(self._blobs.trim, room, blobs)
            write = partial(self._blobs.write, "scheduler")
            await transfer.download(self._worker.scheduler, missing, write)
            trainer.peer = trainer.peer or _free_address(self._worker.ip)
        except Exception as error:
            self._blobs.drop_drafts("scheduler")
            self._fail(assignment, f"{self._worker.address} could not take the inputs: {error}")
        else:
            self._report(orders.Ready(assignment.run, trainer.peer, trainer.formed_by))

    async def _relay(self, trainer: TrainerProcess, report: orders.FromTrainer) -> None:
        assignment = self._current
        if assignment is None or assignment.trainer is not trainer or assignment.run != report.run:
            return
        if not isinstance(report, orders.Finished):
            self._report(report)
            return
        assignment.has_answered = True
        try:
            if blobs := report.outcome.blobs:
                worker = self._worker
                await transfer.upload(worker.scheduler, worker.address, blobs, self._blobs.read)
        except Exception as error:
            self._fail(assignment, f"{self._worker.address} could not send the results: {error}")
        else:
            self._finish(assignment, report)

    def _exited(self, trainer: TrainerProcess, obituary: str) -> None:
        self._alive.discard(trainer)
        self._retire(trainer)
        if self._current and self._current.trainer is trainer:
            self._fail(self._current, obituary)

    def _fail(self, assignment: Assignment, message: str, *, collateral: bool = False) -> None:
        outcome = Outcome(failure=Failure("", message))
        self._finish(assignment, orders.Finished(assignment.run, outcome, collateral=collateral))

    def _finish(self, assignment: Assignment, report: orders.Finished) -> None:
        if assignment is not self._current:
            return
        self._current = None
        self._report(report)
        if assignment.fetching:
            assignment.fetching.cancel()
        # If this trainer is still warm, the next cell of a Run All should have the cores.
        delay = 0 if report.tally is None else SPARE_DELAY_SECONDS
        if self._spare_timer:
            self._spare_timer.cancel()
        self._spare_timer = asyncio.get_running_loop().call_later(delay, self._keep_a_spare)


def _machine_load(worker: Worker) -> tuple[float, int]:
    memory = psutil.virtual_memory()
    return psutil.cpu_percent(), memory.total - memory.available


def _free_address(ip: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as probe:
        probe.bind((ip, 0))
        return str(unparse_host_port(ip, probe.getsockname()[1]))
