"""Points in a run's history, from which another run can go on."""

from nbcluster.protocol.controls import Set
from nbcluster.protocol.message import Message


class Moment(Message, frozen=True):
    """A place between two training steps, which every pass through a cell counts alike."""

    # Completed by the run, over all its loops.
    epochs: int = 0
    # Since the last of them.
    steps: int = 0
    # Training loops begun. None stands for the first that has an epoch left to train.
    loops: int | None = None


class Change(Message, frozen=True):
    """A setting that has changed at a moment, or is to."""

    moment: Moment
    control: Set
    # How many came before it.
    number: int = 0


class Counts(Message, frozen=True):
    """How much of a run's history a checkpoint has behind it."""

    moment: Moment = Moment()
    # Of each series.
    points: dict[str, int] = {}
    changes: int = 0
    # On the axes of the epoch series and of the batch series.
    position: tuple[float, int] = (0, 0)


class Origin(Message, frozen=True):
    """Where a resumed run or a fork joins a stored one."""

    counts: Counts
    # What all ranks apply by themselves, each at its moment.
    script: list[Change]
    # The id of the run that has written to it last.
    run: str
    # Whether its inputs are those that the stored run began with, and not the notebook's of today.
    has_first_inputs: bool = False
    # For a fork: its parent's name, and how many epochs they share.
    parent: str | None = None
    shared_epochs: int = 0
