"""What a user can tell a run."""

from nbcluster.protocol.message import Message


class Pause(Message, frozen=True):
    pass


class Resume(Message, frozen=True):
    pass


class Step(Message, frozen=True):
    """Train to the end of the epoch, then pause."""


class Stop(Message, frozen=True):
    """End this and any later training loop; the cell then finishes."""

    # If the run is a trial, its sweep may begin no more.
    with_sweep: bool = False
    # The user who sent it, if that was not the run's own kernel.
    by: str = ""


class Set(Message, frozen=True):
    epochs: int | None = None
    learning_rate: float | None = None


class Kill(Message, frozen=True):
    """End the trainers at once. Nothing comes back."""


Control = Pause | Resume | Step | Stop | Set | Kill
