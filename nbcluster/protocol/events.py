"""A run's numbered log. The panel, the text display and the event files are views of it."""

from enum import StrEnum
from typing import Any, Literal

from nbcluster.protocol.checkpoint import Position
from nbcluster.protocol.debugging import PromptKind
from nbcluster.protocol.history import Change
from nbcluster.protocol.media import Media
from nbcluster.protocol.message import Message
from nbcluster.protocol.spec import Outcome


class State(StrEnum):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    RECOVERING = "recovering"
    FINISHED = "finished"
    STOPPED = "stopped"
    FAILED = "failed"

    @property
    def ended(self) -> bool:
        return self in (State.FINISHED, State.STOPPED, State.FAILED)

    def __repr__(self) -> str:
        return repr(self.value)


class StateChanged(Message, frozen=True):
    state: State


class Queued(Message, frozen=True):
    """The run's place in line, from 1. Sent whenever it changes."""

    place: int
    waiting: int


class Formed(Message, frozen=True):
    """The run has a new gang. Any ranks beyond these are gone."""

    ranks: int
    workers: int


class Checkpointed(Message, frozen=True):
    """The scheduler holds a new checkpoint."""

    position: Position


class PackagesWanted(Message, frozen=True):
    """A worker waits for packages that were not sent ahead. Any kernel that has them may answer."""

    names: list[str]


class RankStatus(Message, frozen=True):
    """Sent when a rank starts, then about once a second; in a large gang, ever less often."""

    rank: int
    host: str
    devices: list[str]
    memory_bytes: int
    # Samples a second of its own computing, without the wait for other ranks.
    samples_per_second: float | None = None
    # The share of its steps' time in which it did not wait. 0 until it has timed one.
    busy_share: float = 0.0


class Output(Message, frozen=True):
    rank: int
    stream: Literal["stdout", "stderr"]
    text: str


class Display(Message, frozen=True):
    """Rich output: a MIME bundle to show, or to put in the place of `display_id`."""

    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None = None
    update: bool = False


class ClearOutput(Message, frozen=True):
    wait: bool


class Notice(Message, frozen=True):
    """One line from nbcluster itself that the user should read."""

    text: str


class Scalars(Message, frozen=True):
    """New points by series, each as (step, value, wall time)."""

    points: dict[str, list[tuple[int, float, float]]]
    # The part of each key that is its writer's folder. The rest is the tag, which may have slashes.
    folders: dict[str, str] = {}
    # How many points each series had before these.
    before: dict[str, int] = {}


class TimeSplit(Message, frozen=True):
    """Seconds that the run's training steps have spent, on rank 0."""

    compute: float
    input: float
    network: float
    # Otherwise the framework does not tell it, and it is part of `compute`.
    knows_network: bool = True


class Progress(Message, frozen=True):
    """Where the current training loop stands."""

    # Completed by the run, over all its loops.
    completed_epochs: int = 0
    # Completed by this loop, and its total.
    epoch: int = 0
    epochs: int | None = None
    # Within the current epoch; the total is unknown for some inputs.
    step: int = 0
    steps: int | None = None
    samples_per_second: float | None = None
    seconds_left: float | None = None
    learning_rate: float | None = None
    split: TimeSplit | None = None
    # The step of the input that has every rank prepare every row, and why.
    input_obstacle: str | None = None
    # Whether --balance is off, and would apply.
    can_balance: bool = False
    # The rows of one step on all ranks, where the cell gives a batch size for each.
    global_batch: int | None = None


class Applied(Message, frozen=True, tag="Steered"):
    """A control that all ranks applied, on the axes of the epoch and batch series."""

    label: str
    epoch: float
    batch: int
    change: Change | None = None


class Asked(Message, frozen=True):
    """The run waits at a prompt, whose text the scheduler has."""

    number: int
    rank: int
    kind: PromptKind


class Answered(Message, frozen=True):
    """It no longer waits there."""

    number: int


class Refused(Message, frozen=True):
    """A control that could not apply, and why."""

    reason: str


class Ended(Message, frozen=True):
    state: State
    outcome: Outcome


Event = (
    StateChanged
    | Queued
    | Formed
    | Checkpointed
    | PackagesWanted
    | RankStatus
    | Output
    | Display
    | ClearOutput
    | Notice
    | Scalars
    | Media
    | Progress
    | Applied
    | Asked
    | Answered
    | Refused
    | Ended
)
