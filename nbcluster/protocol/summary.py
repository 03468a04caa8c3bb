"""What the scheduler tells anyone about the runs that it holds."""

from nbcluster.protocol.events import Progress, State
from nbcluster.protocol.message import Message
from nbcluster.protocol.spec import RunSpec

RECORD_FORMAT = 1


class RecordHead(Message, frozen=True):
    """With the run's events, all that a new kernel needs in order to attach."""

    spec: RunSpec
    format: int = RECORD_FORMAT


class RunSummary(Message, frozen=True):
    id: str
    name: str
    user: str
    kernel: str
    state: State
    # Of its gang; while it waits, the most that it would take.
    workers: int
    # In line, from 1.
    place: int | None
    progress: Progress
    # By the scheduler's clock. The second is None while it waits for its first gang.
    seconds_waited: float
    seconds_run: float | None
    seconds_since_end: float | None = None
    sweep: str | None = None
    kernel_is_connected: bool = False
    notebook: str = ""
