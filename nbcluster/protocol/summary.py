"""What the scheduler tells anyone about the runs that it holds."""

from nbcluster.protocol.events import Progress, State
from nbcluster.protocol.message import Message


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
