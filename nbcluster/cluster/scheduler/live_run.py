"""A run that has not ended: what it keeps from one gang to the next."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from nbcluster.cluster import logs
from nbcluster.cluster.scheduler.attempt import Attempt
from nbcluster.cluster.scheduler.instructions import Instruction, Publish
from nbcluster.cluster.scheduler.prompts import Prompts
from nbcluster.protocol import events, orders
from nbcluster.protocol.checkpoint import Checkpoint, Snapshot, format_of
from nbcluster.protocol.controls import Control, Stop
from nbcluster.protocol.events import Event, State
from nbcluster.protocol.media import Media
from nbcluster.protocol.spec import Failure, Outcome, RunSpec

logger = logging.getLogger(__name__)

# A run that named no number of workers waits this long for a lost one, then goes on without it.
RESTART_SECONDS = 15


@dataclass
class LiveRun:
    spec: RunSpec
    submitted: float
    fewest: int
    most: int
    state: State = State.QUEUED
    state_since: float = 0
    admitted: float | None = None
    place: events.Queued | None = None
    # Its workers. It holds on to them between attempts.
    gang: list[str] = field(default_factory=list)
    attempt: Attempt | None = None
    attempts: int = 0
    restarts: int = 0
    # Why it has no gang at work, and since when.
    loss: Failure | None = None
    lost_at: float = 0
    # Its size before growing, until the larger gang has reached the checkpoint.
    grown_from: int | None = None
    # Its forks have its workers.
    has_lent: bool = False
    # Workers that others could not reach.
    avoided: set[str] = field(default_factory=set)
    checkpoint: Checkpoint | None = None
    controls: list[Control] = field(default_factory=list)
    points: Counter[str] = field(default_factory=Counter)
    progress: events.Progress = field(default_factory=events.Progress)
    # What has been said once, and need not be again.
    said: set[object] = field(default_factory=set)
    # When one of the cluster's limits, or another user, stopped it.
    limited_at: float | None = None
    # Set when the scheduler itself ends the run; it then overrules what the ranks report.
    verdict: Outcome | None = None
    # The verdict is for going on too long after it was stopped.
    is_late: bool = False

    def __post_init__(self) -> None:
        self.prompts = Prompts(self.spec)

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def is_short_of_workers(self) -> bool:
        return self.state is State.RECOVERING and not self.attempt and len(self.gang) < self.fewest

    def begin_at(self, checkpoint: Checkpoint | None) -> None:
        """A stored run's, whose points so far it does not make again."""
        self.checkpoint = checkpoint
        self.points.update(checkpoint.counts.points if checkpoint else {})

    def log(self, message: str, *arguments: object) -> None:
        logger.info(f"Run %s {message}", logs.label(self.spec), *arguments)

    def paused_for(self, now: float) -> float:
        return now - self.state_since if self.state is State.PAUSED else self.prompts.open_for(now)

    def publish(self, event: Event, now: float) -> list[Instruction]:
        match event:
            case events.StateChanged(state):
                self.state, self.state_since = state, now
                self.grown_from = self.grown_from if state is State.RECOVERING else None
            case events.Notice(text):
                # Each pass through the cell would say it again.
                return self.say(text)
            case events.Ended():
                self.prompts.forget()
            case events.Progress():
                self.progress = event
            case events.Scalars(points):
                self.points.update({key: len(added) for key, added in points.items()})
            case Media():
                self.points[event.series] = event.number
        return [Publish(self.id, event)]

    def say(self, text: str, *, topic: object = None) -> list[Instruction]:
        if (topic or text) in self.said:
            return []
        self.said.add(topic or text)
        return [Publish(self.id, events.Notice(text))]

    def take_control(self, control: Control, now: float) -> list[Instruction]:
        self.controls.append(control)
        told = orders.ApplyControl(self.id, control)
        todo = self.attempt.tell_leader(told) if self.attempt else []
        if isinstance(control, Stop):
            todo += self.prompts.stop(now) + self.settle_prompts(now)
        return todo

    def settle_prompts(self, now: float) -> list[Instruction]:
        todo = self.prompts.settle(None if self.verdict else self.attempt, now)
        return [i for text in self.prompts.take_notices() for i in self.say(text)] + todo

    def pending_controls(self) -> list[Instruction]:
        """For a gang that has just started: those that came since its checkpoint."""
        assert self.attempt is not None
        pending = self.controls[self.checkpoint.controls if self.checkpoint else 0 :]
        return [
            i for c in pending for i in self.attempt.tell_leader(orders.ApplyControl(self.id, c))
        ]

    def commit(self, snapshot: Snapshot, leader: orders.Saved) -> None:
        loop = snapshot.position.loop
        old = self.checkpoint.snapshots if self.checkpoint else []
        # Later ones came of another pass through this loop, which may have ended otherwise.
        kept = [*(earlier for earlier in old if earlier.position.loop < loop), snapshot]
        while len(kept) > 1 and _size(kept) > self.spec.limits.checkpoint_bytes:
            del kept[0]
        self.checkpoint = Checkpoint(
            kept, leader.model, leader.controls, format_of(kept), leader.counts, leader.weights
        )

    def wants(self, now: float) -> int:
        """How many workers it needs in order to go on now."""
        is_patient = self.spec.workers is None and now - self.lost_at < RESTART_SECONDS
        return self.most if is_patient else self.fewest

    def where_it_resumes(self) -> str:
        if not self.checkpoint:
            return "from the start, as there is no checkpoint yet"
        return f"from its checkpoint {self.checkpoint.position}"


def _size(snapshots: list[Snapshot]) -> int:
    return sum(blob.size for blob in {blob for saved in snapshots for blob in saved.blobs})
