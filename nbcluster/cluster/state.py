"""The life cycle of runs: a pure state machine. Stimuli go in, instructions come out."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from nbcluster.cluster.failures import deadlock, root_cause
from nbcluster.protocol import events, orders
from nbcluster.protocol.commands import Command, Control, Kill, Stop
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Event, State
from nbcluster.protocol.spec import Failure, Outcome, RunSpec


@dataclass(frozen=True)
class Send:
    worker: str
    order: orders.Order


@dataclass(frozen=True)
class Publish:
    run: str
    event: Event


@dataclass(frozen=True)
class AbortLater:
    """Call `abort` once the other ranks have had time to end by themselves."""

    run: str


Instruction = Send | Publish | AbortLater


@dataclass
class LiveRun:
    spec: RunSpec
    phase: Literal["queued", "preparing", "executing"] = "queued"
    gang: list[str] = field(default_factory=list)
    ready: dict[int, orders.Ready] = field(default_factory=dict)
    waiting: dict[int, orders.Waiting] = field(default_factory=dict)
    # In order of arrival.
    finished: dict[int, orders.Finished] = field(default_factory=dict)
    early_controls: list[Control] = field(default_factory=list)
    # Set when the scheduler itself ends the run; it then overrules what the ranks report.
    verdict: Outcome | None = None

    @property
    def gang_key(self) -> str:
        """Runs with equal keys can share trainers, whose peers and devices are fixed for life."""
        spec = self.spec
        return repr((spec.kernel, self.gang, spec.strategy, spec.cpu_devices))

    def prepare(self, *, fresh: bool) -> list[Instruction]:
        self.phase = "preparing"
        self.ready.clear()
        return [
            Send(worker, orders.Prepare(self.spec, self.gang_key, rank, fresh))
            for rank, worker in enumerate(self.gang)
        ]


class ClusterState:
    """Invariant: a worker is in the gang of at most one live run."""

    def __init__(self) -> None:
        self.workers: dict[str, orders.Joined] = {}
        self.kernels: set[str] = set()
        # Oldest first, which is the order of the queue.
        self.runs: dict[str, LiveRun] = {}

    def run_on(self, worker: str) -> LiveRun | None:
        return next((run for run in self.runs.values() if worker in run.gang), None)

    def kernel_joined(self, kernel: str) -> list[Instruction]:
        self.kernels.add(kernel)
        return [Send(worker, orders.WarmUp()) for worker in self.workers]

    def kernel_left(self, kernel: str) -> list[Instruction]:
        if kernel not in self.kernels:
            return []
        self.kernels.remove(kernel)
        todo: list[Instruction] = []
        # Newest first, so that ending one does not start the next.
        for run in reversed(list(self.runs.values())):
            if run.spec.kernel == kernel:
                todo += self._overrule(run, _failed("The notebook disconnected."))
        todo += [Send(worker, orders.Retire(kernel)) for worker in self.workers]
        if not self.kernels:
            todo += [Send(worker, orders.Rest()) for worker in self.workers]
        return todo

    def worker_left(self, worker: str) -> list[Instruction]:
        if self.workers.pop(worker, None) is None:
            return []
        todo: list[Instruction] = []
        run = self.run_on(worker)
        if run and (rank := run.gang.index(worker)) not in run.finished:
            lost = _failed(f"Its worker, {worker}, left the cluster. See that worker's log.")
            todo += self._finished(run, rank, orders.Finished(run.spec.id, lost))
        return todo + self._schedule()

    def submit(self, spec: RunSpec) -> list[Instruction]:
        if spec.workers > len(self.workers):
            raise ClusterError(too_few_workers(spec.workers, len(self.workers)))
        self.runs[spec.id] = LiveRun(spec)
        return self._schedule()

    def command(self, run_id: str, command: Command) -> list[Instruction]:
        run = self.runs.get(run_id)
        if run is None:
            return []
        if isinstance(command, Kill):
            return self._overrule(run, _failed("The run was killed."))
        if run.phase == "executing":
            return [Send(worker, orders.Steer(run_id, command)) for worker in run.gang]
        if isinstance(command, Stop) and run.phase == "queued":
            return self._overrule(run, Outcome(stopped=True))
        run.early_controls.append(command)
        return []

    def report(self, worker: str, report: orders.Report) -> list[Instruction]:
        if isinstance(report, orders.Joined):
            self.workers[worker] = report
            warm_up: list[Instruction] = [Send(worker, orders.WarmUp())] if self.kernels else []
            return warm_up + self._schedule()
        run = self.runs.get(report.run)
        if run is None or worker not in run.gang:
            return []
        rank = run.gang.index(worker)
        if rank in run.finished:
            return []
        match report:
            case orders.Ready():
                return self._ready(run, rank, report)
            case orders.Emitted():
                return [Publish(report.run, event) for event in report.events]
            case orders.Waiting():
                run.waiting[rank] = report
                return self._check_deadlock(run)
            case orders.Finished():
                return self._finished(run, rank, report)

    def abort(self, run_id: str) -> list[Instruction]:
        run = self.runs.get(run_id)
        if run is None:
            return []
        salvages = run.phase == "executing" and run.verdict is None
        return [
            Send(worker, orders.Abort(run_id, salvage=rank == 0 and salvages))
            for rank, worker in enumerate(run.gang)
            if rank not in run.finished
        ]

    def _schedule(self) -> list[Instruction]:
        """First come, first served; a run gets all its workers at once or waits."""
        todo: list[Instruction] = []
        free = [worker for worker in self.workers if self.run_on(worker) is None]
        blocked = False
        for run in [run for run in self.runs.values() if run.phase == "queued"]:
            wanted = run.spec.workers
            if wanted > len(self.workers):
                todo += self._end(run, _failed(too_few_workers(wanted, len(self.workers))))
            elif blocked or wanted > len(free):
                blocked = True
            else:
                run.gang, free = free[:wanted], free[wanted:]
                todo.append(Publish(run.spec.id, events.StateChanged(State.STARTING)))
                todo += run.prepare(fresh=False)
        return todo

    def _ready(self, run: LiveRun, rank: int, report: orders.Ready) -> list[Instruction]:
        run.ready[rank] = report
        if len(run.ready) < len(run.gang) or run.finished or run.verdict:
            return []
        if len({ready.formed_by for ready in run.ready.values()}) > 1:
            # A gang that lost a trainer cannot take in a new one.
            return run.prepare(fresh=True)
        run.phase = "executing"
        start = orders.Start(run.spec.id, [ready.peer for _, ready in sorted(run.ready.items())])
        sequence: list[orders.Order] = [start]
        sequence += [orders.Steer(run.spec.id, control) for control in run.early_controls]
        return [Send(worker, order) for worker in run.gang for order in sequence]

    def _finished(self, run: LiveRun, rank: int, report: orders.Finished) -> list[Instruction]:
        first_failure = report.outcome.failure is not None and root_cause(run.finished) is None
        run.finished[rank] = report
        run.waiting.pop(rank, None)
        if len(run.finished) < len(run.gang):
            return [AbortLater(run.spec.id)] if first_failure else self._check_deadlock(run)

        outcome = run.finished[0].outcome
        if failure := root_cause(run.finished):
            outcome = replace(outcome, values=None, failure=failure)
        todo: list[Instruction] = []
        tallies = {report.tally for report in run.finished.values()}
        if len(tallies) > 1 or None in tallies:
            retire = orders.Retire(run.spec.kernel, run.gang_key)
            todo += [Send(worker, retire) for worker in run.gang if worker in self.workers]
        return todo + self._end(run, run.verdict or outcome) + self._schedule()

    def _check_deadlock(self, run: LiveRun) -> list[Instruction]:
        if root_cause(run.finished):
            return []
        failure = deadlock(run.waiting, run.finished)
        return self._overrule(run, Outcome(failure=failure)) if failure else []

    def _overrule(self, run: LiveRun, verdict: Outcome) -> list[Instruction]:
        if run.phase == "queued":
            return self._end(run, verdict) + self._schedule()
        run.verdict = run.verdict or verdict
        return self.abort(run.spec.id)

    def _end(self, run: LiveRun, outcome: Outcome) -> list[Instruction]:
        self.runs.pop(run.spec.id, None)
        state = State.STOPPED if outcome.stopped else State.FINISHED
        if outcome.failure:
            state = State.FAILED
        return [Publish(run.spec.id, events.Ended(state, outcome))]


def _failed(message: str) -> Outcome:
    return Outcome(failure=Failure("", message))


def too_few_workers(wanted: int, present: int) -> str:
    start = "Start more with `dask worker SCHEDULER_ADDRESS` on machines that have nbcluster"
    if present == 0:
        return f"The cluster has no workers. {start.replace('more', 'some')}."
    return (
        f"The run needs {wanted} workers, but the cluster has {present}. Use `-n {present}`, "
        f"or get more: `%cluster connect -n {wanted}` starts local ones. {start}."
    )
