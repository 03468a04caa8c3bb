"""The life of a run on its gang: orders go out from the scheduler, reports come back.

Prepare, Ready, Start, any number of Steer and Emitted, then Finished.
"""

from nbcluster.protocol.commands import Control
from nbcluster.protocol.events import Event
from nbcluster.protocol.message import Message
from nbcluster.protocol.spec import Outcome, RunSpec


class Prepare(Message, frozen=True):
    """Fetch the inputs and find a trainer: one that served `gang` before, unless `fresh`."""

    spec: RunSpec
    gang: str
    rank: int
    fresh: bool = False


class Start(Message, frozen=True):
    run: str
    # Every rank's collective server, in rank order.
    peers: list[str]


class Steer(Message, frozen=True):
    run: str
    control: Control


class Abort(Message, frozen=True):
    """End the run's trainer and report Finished."""

    run: str
    # First let it hand over the files written so far, such as checkpoints.
    salvage: bool = False


class Retire(Message, frozen=True):
    """End the trainers of a kernel, or only of one of its gangs."""

    kernel: str
    gang: str | None = None


class Rest(Message, frozen=True):
    """No kernel is connected: end the spare trainer too."""


class WarmUp(Message, frozen=True):
    """A kernel has connected: start a spare trainer."""


Order = Prepare | Start | Steer | Abort | Retire | Rest | WarmUp


class Joined(Message, frozen=True):
    """A worker can take runs."""

    host: str
    gpus: int
    memory_bytes: int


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


class Finished(Message, frozen=True):
    run: str
    outcome: Outcome
    # Collectives entered so far. Ranks that differ cannot work together again.
    # None if the trainer is gone.
    tally: int | None = None
    # Its error only reflects the loss of another rank.
    collateral: bool = False


Report = Joined | Ready | Emitted | Waiting | Finished


class Execute(Message, frozen=True):
    """From a worker to its trainer. The inputs are in the worker's blob folder."""

    spec: RunSpec
    rank: int
    peers: list[str]


ToTrainer = Execute | Steer | Abort
FromTrainer = Emitted | Waiting | Finished
