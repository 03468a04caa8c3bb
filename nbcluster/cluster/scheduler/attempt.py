"""One gang's attempt at a run, from Prepare until every rank has finished."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Literal

from nbcluster.cluster.scheduler.instructions import Instruction, Send
from nbcluster.protocol import orders
from nbcluster.protocol.blobs import blob_of
from nbcluster.protocol.checkpoint import Snapshot
from nbcluster.protocol.debugging import Locate, Located
from nbcluster.protocol.orders import Placement
from nbcluster.protocol.spec import Failure, RunSpec, framework_of_keras
from nbcluster.protocol.variables import Variables


@dataclass
class Attempt:
    spec: RunSpec
    number: int
    placements: list[Placement]
    resumption: orders.Resumption | None = None
    variables: Variables = field(default_factory=Variables)
    has_started: bool = False
    ready: dict[int, orders.Ready] = field(default_factory=dict)
    waiting: dict[int, orders.Waiting] = field(default_factory=dict)
    # Since the latest `locate`.
    located: dict[int, Located] = field(default_factory=dict)
    # Reports that wait for those stacks: the verdict, or an idle rank and when to name it.
    deadlock: Failure | None = None
    straggler: tuple[int, float] | None = None
    # In order of arrival.
    finished: dict[int, orders.Finished] = field(default_factory=dict)
    # By snapshot, then by rank.
    saved: dict[int, dict[int, orders.Saved]] = field(default_factory=dict)
    # Why it has been asked for a last checkpoint.
    regrouping: Literal["growth", "notice", "loan"] | None = None
    # Its end uses no restart: it has saved that checkpoint, or a worker has given notice.
    is_excused: bool = False
    # When to end the ranks that are still going.
    deadline: float | None = None
    is_aborted: bool = False

    @property
    def workers(self) -> list[str]:
        return list(dict.fromkeys(placement.worker for placement in self.placements))

    @cached_property
    def key(self) -> str:
        """Runs with equal keys can share trainers, whose peers and devices are fixed for life."""
        spec = self.spec
        of_keras = framework_of_keras(spec.keras_backend)
        framework = of_keras if spec.framework == "none" else spec.framework
        traits = spec.kernel, self.placements, framework, spec.strategy, spec.cpu_devices
        # Hashed, since it goes to every rank, and lists them all.
        return blob_of(repr(traits).encode()).digest

    @property
    def is_located(self) -> bool:
        return len(self.located.keys() | self.finished.keys()) == len(self.placements)

    def locate(self) -> list[Instruction]:
        self.located = {}
        return [Send(worker, Locate(self.spec.id)) for worker in self.workers]

    def forget_idleness(self) -> None:
        """All were idle for as long as a pause lasted."""
        self.waiting = {rank: wait for rank, wait in self.waiting.items() if not wait.is_idle}

    def prepare(self, *, fresh: bool) -> list[Instruction]:
        self.ready.clear()
        prepare = partial(orders.Prepare, self.spec, self.key, self.number)
        return [
            Send(placement.worker, prepare(placement, fresh, self.resumption, self.variables))
            for placement in self.placements
        ]

    def note_ready(self, rank: int, report: orders.Ready) -> list[Instruction]:
        self.ready[rank] = report
        if len(self.ready) < len(self.placements) or self.finished or self.is_aborted:
            return []
        if len({ready.formed_by for ready in self.ready.values()}) > 1:
            # A gang that lost a trainer cannot take in a new one.
            return self.prepare(fresh=True)
        self.has_started = True
        start = orders.Start(self.spec.id, [ready.peer for _, ready in sorted(self.ready.items())])
        return [Send(worker, start) for worker in self.workers]

    def note_saved(self, rank: int, report: orders.Saved) -> tuple[Snapshot, orders.Saved] | None:
        """Once a snapshot is whole: it, and rank 0's report. Until then nothing refers to it."""
        reports = self.saved.setdefault(report.number, {})
        reports[rank] = report
        if len(reports) < len(self.placements):
            return None
        self.saved = {number: r for number, r in self.saved.items() if number > report.number}
        self.is_excused |= report.is_last
        parts = [reports[rank].part for rank in range(len(self.placements))]
        return Snapshot(report.position, parts), reports[0]

    def tell_leader(self, order: orders.Order) -> list[Instruction]:
        """Rank 0 passes it on to the others, at a step on which all agree."""
        return [Send(self.placements[0].worker, order)] if self.has_started else []

    def end_by(self, deadline: float) -> None:
        self.deadline = min(deadline, self.deadline or deadline)

    def abort(self, *, salvage: bool = False) -> list[Instruction]:
        self.deadline, self.is_aborted = None, True
        salvage = salvage and self.has_started
        return [
            Send(
                placement.worker,
                orders.Abort(self.spec.id, placement.rank, salvage and placement.rank == 0),
            )
            for placement in self.placements
            if placement.rank not in self.finished
        ]
