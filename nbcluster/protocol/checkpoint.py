"""What a run saves in order to go on later: after losing a rank, or as another run."""

from nbcluster.protocol.history import Counts
from nbcluster.protocol.message import Message
from nbcluster.protocol.spec import Blob, File, Parcel, blobs_of

CHECKPOINT_FORMAT = 2
# Only of one that has shards, so that a reader of format 2 still opens the others.
SHARDED_FORMAT = 3
USABLE_FORMATS = CHECKPOINT_FORMAT, SHARDED_FORMAT


class Position(Message, frozen=True):
    """A point in one of the cell's training loops, which are numbered in order of starting."""

    loop: int
    epochs_done: int
    # Into the next epoch.
    steps_done: int = 0

    def __str__(self) -> str:
        where = f"after epoch {self.epochs_done}"
        if self.steps_done:
            where = f"at step {self.steps_done} of epoch {self.epochs_done + 1}"
        return f"{where} of training loop {self.loop + 1}" if self.loop else where


class Part(Message, frozen=True):
    """One rank's state. What ranks have in common is the same blobs, and is stored once."""

    state: Parcel
    # Counters, random generators and the place in the data.
    extras: Blob
    # Written since the loop began.
    files: list[File]
    # Its share of the state that is split between the ranks.
    shards: list[File] = []

    @property
    def blobs(self) -> list[Blob]:
        return [self.extras, *blobs_of(self.state, [*self.files, *self.shards])]


class Snapshot(Message, frozen=True):
    position: Position
    # In rank order.
    parts: list[Part]

    @property
    def blobs(self) -> list[Blob]:
        return [blob for part in self.parts for blob in part.blobs]

    @property
    def shards(self) -> list[File]:
        return [file for part in self.parts for file in part.shards]


def format_of(snapshots: list[Snapshot]) -> int:
    return SHARDED_FORMAT if any(each.shards for each in snapshots) else CHECKPOINT_FORMAT


class Checkpoint(Message, frozen=True):
    """The latest snapshot of each loop, in the loops' order, since the cell runs again."""

    snapshots: list[Snapshot]
    # For the user: what the last loop trains, whole.
    model: Parcel | None
    # How many of the run's controls the last snapshot has taken in.
    controls: int
    format: int = CHECKPOINT_FORMAT
    counts: Counts = Counts()
    # If the run is stored: its models' weights, in the framework's own format.
    weights: list[File] = []

    @property
    def position(self) -> Position:
        return self.snapshots[-1].position

    @property
    def blobs(self) -> list[Blob]:
        saved = [blob for snapshot in self.snapshots for blob in snapshot.blobs]
        return saved + blobs_of(self.model, self.weights)
