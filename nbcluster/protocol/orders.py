"""The life of a run on its gang: orders go out from the scheduler, reports come back.

Prepare, Ready, Start, any number of ApplyControl, Emitted and Saved, then Finished. After a loss,
the same again with a new gang.
"""

from typing import Literal

from nbcluster.protocol.checkpoint import Checkpoint, Part, Position
from nbcluster.protocol.controls import Control
from nbcluster.protocol.debugging import (
    Answer,
    Asking,
    DebuggingOrder,
    DebuggingReport,
    Locate,
    Located,
)
from nbcluster.protocol.events import Event
from nbcluster.protocol.history import Counts
from nbcluster.protocol.message import Message
from nbcluster.protocol.packages import Package
from nbcluster.protocol.spec import Blob, File, Framework, Outcome, Parcel, RunSpec, blobs_of
from nbcluster.protocol.variables import Variables

# How long a worker that is told to end waits for a checkpoint. Spot machines get 15 s.
NOTICE_SECONDS = 12
# For a failure. A `loss` is no fault of the cell's; an `echo` only reflects another rank's failure.
Blame = Literal["cell", "loss", "echo"]


class Placement(Message, frozen=True):
    """A rank's place. A worker has one rank, or under PyTorch one for each GPU."""

    worker: str
    rank: int
    local_rank: int = 0
    local_ranks: int = 1
    # The worker's, for CUDA_VISIBLE_DEVICES. None if it has found none to share out.
    gpus: tuple[str, ...] | None = None
    # As the worker has `Joined`.
    tpu_hosts: int | None = None


class Resumption(Message, frozen=True):
    """What earlier gangs of the run have left."""

    checkpoint: Checkpoint | None
    # How many points of each series the user already has.
    points: dict[str, int]


def _blobs_of_all_ranks(spec: RunSpec, resumption: Resumption | None) -> list[Blob]:
    return spec.blobs + (
        resumption.checkpoint.blobs if resumption and resumption.checkpoint else []
    )


class Prepare(Message, frozen=True):
    """Fetch the inputs and find a trainer: one that served `gang` before, unless `fresh`."""

    spec: RunSpec
    gang: str
    attempt: int
    placement: Placement
    fresh: bool = False
    resumption: Resumption | None = None
    variables: Variables = Variables()

    @property
    def blobs(self) -> list[Blob]:
        checkpoint = self.resumption.checkpoint if self.resumption else None
        snapshots = checkpoint.snapshots if checkpoint else []
        parts = (saved.parts[self.placement.rank % len(saved.parts)] for saved in snapshots)
        # Which of them overlap its own is known only once the cell has sharded the model.
        shards = blobs_of(None, [file for saved in snapshots for file in saved.shards])
        return [*self.spec.blobs, *(blob for part in parts for blob in part.blobs), *shards]

    @property
    def all_blobs(self) -> list[Blob]:
        """Those of every rank, since several may share a worker's cache."""
        return _blobs_of_all_ranks(self.spec, self.resumption)


class Start(Message, frozen=True):
    run: str
    # Every rank's collective server, in rank order.
    peers: list[str]


class ApplyControl(Message, frozen=True):
    run: str
    control: Control


class Regroup(Message, frozen=True):
    """Save a last checkpoint and wait to be ended: now, or at the end of the epoch."""

    run: str
    at_once: bool


class Stored(Message, frozen=True):
    """The latest checkpoint has left the workers or been given up, so another may be made."""

    run: str


class Abort(Message, frozen=True):
    """End the rank's trainer and report Finished."""

    run: str
    rank: int
    # First let it hand over the files written so far.
    salvage: bool = False


class Retire(Message, frozen=True):
    """End the idle trainers of a kernel, or only of one of its gangs."""

    kernel: str
    gang: str | None = None
    # Those that hold this run's failed cell end only after its post mortem.
    spare: str = ""


class Rejoin(Message, frozen=True):
    """The worker was given up for lost: drop its ranks, and report Joined."""


class Rest(Message, frozen=True):
    """No kernel is connected: end the fork servers too."""


class WarmUp(Message, frozen=True):
    """A kernel has loaded a framework: start a fork server."""

    framework: Framework = "none"
    variables: Variables = Variables()


Order = (
    Answer
    | Locate
    | Prepare
    | Start
    | ApplyControl
    | Regroup
    | Stored
    | Abort
    | Retire
    | Rejoin
    | Rest
    | WarmUp
)


class Joined(Message, frozen=True):
    """A worker can take runs."""

    host: str
    gpus: list[str]
    memory_bytes: int
    # In its TPU's slice, or 0 if it cannot tell. None if it has no TPU.
    tpu_hosts: int | None = None


class Leaving(Message, frozen=True):
    """A worker has been told to end. It waits a little for its run to save a checkpoint."""


class Ready(Message, frozen=True):
    run: str
    peer: str
    # The run at which this trainer joined its gang; None for a trainer that has not yet.
    formed_by: str | None


class Emitted(Message, frozen=True):
    run: str
    events: list[Event]


class Waiting(Message, frozen=True):
    """A rank has spent a while in or after its `count`th collective, which is of kind `key`."""

    run: str
    count: int
    key: int
    traceback: str
    # It has used next to no processor time for the run's stall limit.
    is_idle: bool = False


class Saved(Message, frozen=True):
    """A rank's part of its gang's `number`th snapshot."""

    run: str
    number: int
    position: Position
    part: Part
    # From rank 0.
    model: Parcel | None = None
    controls: int = 0
    # It answers Regroup.
    is_last: bool = False
    # From rank 0.
    counts: Counts = Counts()
    weights: list[File] = []
    # The model's blobs that are other ranks' shards.
    elsewhere: list[Blob] = []

    @property
    def blobs(self) -> list[Blob]:
        others = set(self.elsewhere)
        return self.part.blobs + [b for b in blobs_of(self.model, self.weights) if b not in others]


class Unsaved(Message, frozen=True):
    """A rank's part will never come, so the other parts are of no use."""

    run: str
    number: int


class Signalled(Message, frozen=True):
    """A trainer has had SIGTERM."""

    run: str


class Finished(Message, frozen=True):
    run: str
    outcome: Outcome
    # Collectives entered so far. Ranks that differ cannot work together again.
    # None if the trainer is gone.
    tally: int | None = None
    blame: Blame = "cell"
    # The ranks that it could not reach.
    unreachable: list[int] = []
    # The trainer has served long enough, and holds nothing that would be lost with it.
    is_worn: bool = False
    # It holds the frames of the cell's exception, for a post mortem.
    keeps_frames: bool = False


Whereabouts = Waiting | Asking | Located
RankReport = Ready | Emitted | Whereabouts | Saved | Unsaved | Signalled | Finished


class FromRank(Message, frozen=True):
    rank: int
    report: RankReport


Report = Joined | Leaving | FromRank


class Execute(Message, frozen=True):
    """From a worker to its trainer. The inputs are in the worker's blob folder."""

    spec: RunSpec
    placement: Placement
    peers: list[str]
    resumption: Resumption | None = None
    variables: Variables = Variables()
    # The notebook's packages that the trainer lacks, and asks for if the cell imports one.
    absent: list[Package] = []

    @property
    def rank(self) -> int:
        return self.placement.rank

    @property
    def all_blobs(self) -> list[Blob]:
        return _blobs_of_all_ranks(self.spec, self.resumption)

    @property
    def workers(self) -> int:
        return len(self.peers) // self.placement.local_ranks


class Pulse(Message, frozen=True):
    """A trainer or a fork server is not frozen."""


class Importing(Message, frozen=True):
    """The cell waits for one of the absent packages."""

    run: str
    package: str


class Provided(Message, frozen=True):
    """The answer: all that need not be asked for again, and why the package is not there."""

    packages: list[str]
    problem: str | None = None


ToTrainer = DebuggingOrder | Execute | ApplyControl | Regroup | Stored | Abort | Provided
FromTrainer = (
    DebuggingReport | Emitted | Waiting | Saved | Unsaved | Signalled | Finished | Importing | Pulse
)
