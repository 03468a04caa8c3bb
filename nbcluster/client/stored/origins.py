"""Where in a stored run another one begins: to resume it, or to fork from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from nbcluster import settings
from nbcluster.client.connect.connection import Connection
from nbcluster.client.tables import counted
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.controls import Set
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import State
from nbcluster.protocol.history import Change, Counts, Moment, Origin
from nbcluster.protocol.spec import RunSpec
from nbcluster.store import journal
from nbcluster.store.files import RunFiles
from nbcluster.store.folder import folder_at
from nbcluster.store.journal import Line
from nbcluster.store.reading import DamageError, Stored
from nbcluster.store.record import Entry
from nbcluster.store.writer import new_record


@dataclass
class Start:
    """Its checkpoint, if it has one, is on the scheduler."""

    stored: Stored
    origin: Origin
    entry: Entry | None
    checkpoint: Checkpoint | None
    # Curves and marks, up to the checkpoint.
    history: list[Line]
    notices: list[str] = field(default_factory=list)


class Sender:
    def __init__(self, connection: Connection, on_progress: OnProgress | None = None) -> None:
        self._connection, self._on_progress = connection, on_progress

    def latest_of(self, stored: Stored, entries: Sequence[Entry], lines: list[Line]) -> Start:
        """The last that is whole, or else the cell's start."""
        notices: list[str] = []
        for entry in reversed(entries):
            try:
                checkpoint = self._send(stored, entry)
            except DamageError as error:
                if stored.refresh() and entry not in stored.record.checkpoints:
                    # Its run goes on, and has just pruned it.
                    continue
                notices.append(f"The checkpoint {entry.where} is damaged, and is passed over.")
                if entry is entries[0]:
                    raise error from None
            else:
                return _start(stored, entry, checkpoint, lines, notices)
        return _start(stored, None, None, lines, notices)

    def _send(self, stored: Stored, entry: Entry) -> Checkpoint:
        # The run's controls are counted anew.
        checkpoint = replace(stored.checkpoint(entry), controls=0)
        with stored.copy_of(checkpoint.blobs, settings.scratch_folder()) as copies:
            self._connection.upload(checkpoint.blobs, copies.read, self._on_progress, "checkpoint")
        return checkpoint


def _start(
    stored: Stored,
    entry: Entry | None,
    checkpoint: Checkpoint | None,
    lines: list[Line],
    notices: list[str],
) -> Start:
    counts = checkpoint.counts if checkpoint else Counts()
    history = journal.shared_history(lines, counts)
    script = still_to_make(journal.changes_in(lines), stored.record.script, counts)
    origin = Origin(counts, script, stored.record.run, has_first_inputs=entry is None)
    return Start(stored, origin, entry, checkpoint, history, notices)


def still_to_make(made: list[Change], planned: list[Change], counts: Counts) -> list[Change]:
    """What the run has changed since a checkpoint, then what it was going to."""
    done = {(change.moment, change.control) for change in made}
    ahead = [change for change in planned if (change.moment, change.control) not in done]
    return [change for change in made if change.number >= counts.changes] + ahead


def to_resume(stored: Stored, sender: Sender) -> Start:
    lines, name = stored.lines(), stored.record.name
    start = sender.latest_of(stored, stored.record.checkpoints, lines)
    where = f"from its checkpoint {start.entry.where}" if start.entry else "from the start"
    why = "" if start.entry else ", as it has no checkpoint"
    start.notices.append(f"{name} goes on {where}{why}.")
    return start


def to_fork(stored: Stored, epoch: int, wanted: Set, sender: Sender, *, has_inputs: bool) -> Start:
    """Without the inputs as they were sent, the cell cannot be run again from its start."""
    record = stored.record
    _check_reach(stored, epoch, wanted)
    lines = stored.lines()
    shared = sum(change.moment.epochs < epoch for change in journal.changes_in(lines))
    usable = [
        entry
        for entry in record.checkpoints
        if (entry.moment.epochs, entry.moment.steps) <= (epoch, 0) and entry.changes <= shared
    ]
    start = sender.latest_of(stored, usable, lines) if usable or has_inputs else None
    if start is None or not (start.entry or has_inputs):
        raise _out_of_reach(stored, epoch)
    earlier = [change for change in start.origin.script if change.moment.epochs < epoch]
    singles = (Set(epochs=wanted.epochs), Set(learning_rate=wanted.learning_rate))
    own = [Change(Moment(epoch), single) for single in singles if single != Set()]
    # Unless it is told otherwise, it is as long as its parent.
    totals = [c for c in start.origin.script[len(earlier) :] if c.control.epochs is not None]
    later = [] if wanted.epochs else totals
    script = sorted([*earlier, *later, *own], key=lambda c: (c.moment.epochs, c.moment.steps))
    start.origin = replace(
        start.origin,
        script=script,
        has_first_inputs=has_inputs,
        parent=record.name,
        shared_epochs=epoch,
    )
    if (reached := start.origin.counts.moment.epochs) < epoch:
        since = f"epoch {reached}" if reached else "the start"
        start.notices.append(
            f"No checkpoint of epoch {epoch} is kept, so the fork first trains as {record.name} "
            f"did, from {since}."
        )
    return start


def _check_reach(stored: Stored, epoch: int, wanted: Set) -> None:
    record = stored.record
    if epoch > record.epoch:
        raise ClusterError(
            f"{record.name} has completed {counted(record.epoch, 'epoch')}, so a fork cannot "
            f"share {epoch}."
        )
    if wanted.epochs is None and record.state == State.FINISHED and epoch == record.epochs:
        raise ClusterError(
            f"{record.name} ended at epoch {epoch}, so the fork would have none to train. Give a "
            f"new total, such as epochs={2 * epoch}."
        )
    # With several loops, the total is one loop's, and only the trainers can tell.
    has_one_loop = all(entry.moment.loops == 1 for entry in record.checkpoints)
    if wanted.epochs is not None and wanted.epochs < epoch and has_one_loop:
        raise ClusterError(
            f"epochs is the fork's total, with the {epoch} that it shares, so it cannot be "
            f"{wanted.epochs}. For {wanted.epochs} more, give epochs={epoch + wanted.epochs}."
        )


def _out_of_reach(stored: Stored, epoch: int) -> ClusterError:
    record = stored.record
    moments = (entry.moment for entry in record.checkpoints)
    later = [end for m in moments if epoch < (end := m.epochs + bool(m.steps)) <= record.epoch]
    nearest = f"The nearest epoch that works is {min(later)}." if later else "Run its cell again."
    return ClusterError(
        f"{record.name} has no checkpoint up to epoch {epoch}, and this cluster does not have the "
        f"inputs that it began with. {nearest}"
    )


def store_fork(start: Start, spec: RunSpec) -> RunFiles:
    """Its own copy of all that it shares, so that either can be deleted or pruned."""
    assert spec.storage
    record = new_record(spec)
    record.epoch = start.origin.counts.moment.epochs
    files = RunFiles(folder_at(spec.storage.folder), record)
    try:
        files.add_spec(spec)
        if start.entry:
            files.share_checkpoint(start.stored, start.entry)
        for line in start.history:
            files.pages.add(line)
        files.commit()
    except OSError as error:
        files.remove_all()
        raise ClusterError(f"The fork cannot be stored in {files.folder.place}: {error}") from None
    return files
