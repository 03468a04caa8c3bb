"""What a worker and its fork server say to one another.

The worker asks for a trainer with one byte, which carries two descriptors: the trainer's socket,
and its folder. It closes its side for writing when it wants no more.
"""

from nbcluster.protocol.message import Message
from nbcluster.protocol.orders import Pulse


class Imported(Message, frozen=True):
    """The server is ready. If it cannot fork safely, it becomes the first trainer itself."""

    obstacle: str | None
    # All that its imports looked for, found or not. No other package can have changed it.
    modules: list[str]


class Forked(Message, frozen=True):
    pid: int


class Exited(Message, frozen=True):
    pid: int
    code: int


FromForkServer = Pulse | Imported | Forked | Exited
