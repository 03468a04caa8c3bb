"""Storing a run as it trains, from a thread of the scheduler's or of the kernel's."""

import contextlib
import errno
import threading
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from nbcluster.protocol import events
from nbcluster.protocol.blobs import Span, blob_of
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Event, State
from nbcluster.protocol.history import Origin
from nbcluster.protocol.message import encode
from nbcluster.protocol.spec import RunSpec
from nbcluster.store import journal
from nbcluster.store.files import RunFiles
from nbcluster.store.folder import folder_at
from nbcluster.store.pruning import Losses
from nbcluster.store.record import HEARTBEAT_SECONDS, INTERRUPTED, Record, Writer, read_record

# The most of its curves and output that a stored run lacks.
COMMIT_SECONDS = 2.0
CANNOT_STORE = "The run cannot be stored"
# After a checkpoint that took longer, it rests, so as to leave a slow link mostly free.
_SLOW_SECONDS, _REST = 1.0, 4
_RETRY_SECONDS = 10


class SourceLostError(BaseException):
    """The scheduler is lost, which the run itself reports. No handler of a disk's errors may take
    it for one of those."""


class Source(Protocol):
    """The scheduler."""

    def events(self, since: int) -> tuple[int, list[Event]]:
        """It does not wait."""

    def next_checkpoint(self, *, or_latest: bool) -> Checkpoint | None:
        """Of those that wait, `or_latest` if none does. Its blobs stay until the next call."""

    def read(self, spans: list[Span]) -> bytes: ...


def calls_for_storing(event: Event) -> bool:
    return isinstance(event, events.Scalars | events.Checkpointed)


def new_record(spec: RunSpec) -> Record:
    assert spec.storage
    origin, now = spec.origin, time.time()
    return Record(
        id=spec.storage.id,
        run=spec.id,
        name=spec.name,
        seed=spec.seed,
        source=spec.source,
        began=now,
        resumed=now,
        updated=now,
        parent=origin.parent if origin else None,
        shared_epochs=origin.shared_epochs if origin else 0,
        writer=Writer.new(),
        spec=blob_of(encode(spec)),
        script=origin.script if origin else [],
    )


def _rewound(files: RunFiles, new: Record, origin: Origin) -> RunFiles:
    """Back to where the run that resumes it goes on."""
    old, counts = files.record, origin.counts
    limit = counts.moment.epochs, counts.moment.steps, counts.changes
    kept = [e for e in old.checkpoints if (e.moment.epochs, e.moment.steps, e.changes) <= limit]
    files.record = replace(
        new,
        began=old.began,
        parent=old.parent,
        shared_epochs=old.shared_epochs,
        epoch=counts.moment.epochs,
        ranks=old.ranks,
        journal=old.journal,
        checkpoints=kept,
    )
    files.pages.add(journal.Rewound(counts))
    return files


class _TakenOverError(Exception):
    pass


class RunWriter:
    def __init__(self, spec: RunSpec, source: Source, say: Callable[[str], None]) -> None:
        assert spec.storage
        self._spec, self._storage, self._source, self._say = spec, spec.storage, source, say
        self._files: RunFiles | None = None
        self._losses = Losses()
        self._cursor, self._events = 0, list[Event]()
        self._is_running = self._is_changed = False
        self._end: events.Ended | None = None
        self._rests_until = 0.0
        # An earlier writer may have taken the latest checkpoint and not stored it, or this one.
        self._lacks_latest = True
        # What has gone wrong, for a notebook that has missed it.
        self.problems: list[str] = []
        self._woken, self._progress = threading.Event(), threading.Condition()
        self._asked = self._answered = 0
        self._is_closing = self.is_done = self.has_lost_source = False
        threading.Thread(target=self._run, name=f"store {spec.name}", daemon=True).start()

    def wake(self) -> None:
        self._woken.set()

    def ask(self, *, close: bool = False) -> Callable[[], bool]:
        """Have it store all that the scheduler has. The function says whether that is done."""
        with self._progress:
            self._asked = asked = self._asked + 1
            self._is_closing |= close
        self.wake()
        return lambda: self.is_done or (self._answered >= asked and not close)

    def flush(self, timeout: float | None, *, close: bool = False) -> bool:
        """The same, and wait. Returns whether it was done in time."""
        is_done = self.ask(close=close)
        with self._progress:
            return self._progress.wait_for(is_done, timeout)

    def _run(self) -> None:
        try:
            while not self._end and not self._is_closing:
                asked = self._asked
                self._catch_up(is_urgent=asked > self._answered)
                with self._progress:
                    self._answered = asked
                    self._progress.notify_all()
                self._woken.wait(0 if self._end else COMMIT_SECONDS)
                self._woken.clear()
            # A last checkpoint may have come between asking for one and reading of the end.
            self._catch_up(is_urgent=True)
        except _TakenOverError:
            self._report("another run or notebook has taken it over")
        except SourceLostError:
            self.has_lost_source = True
        except Exception as error:
            self._report(str(error) if isinstance(error, ClusterError) else repr(error))
        finally:
            self._conclude()
            with self._progress:
                self.is_done = True
                self._progress.notify_all()

    def _conclude(self) -> None:
        """Last of all, so that a run which is stored as finished has its last checkpoint."""
        if not (files := self._files):
            return
        files.record.state = self._end.state if self._end else INTERRUPTED
        failure = self._end and self._end.outcome.failure
        files.record.exception = failure.kind if failure else ""
        with contextlib.suppress(OSError, ClusterError):
            if (found := read_record(files.folder)) and found.writer == files.record.writer:
                files.commit()

    def _catch_up(self, *, is_urgent: bool) -> None:
        while True:
            is_resting = time.monotonic() < self._rests_until and not is_urgent
            # First, so that the events read next include its points.
            asks_again = self._lacks_latest
            checkpoint = None if is_resting else self._source.next_checkpoint(or_latest=asks_again)
            try:
                self._store(checkpoint)
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                self._report("its disk is full" if is_full else str(error))
                if checkpoint:
                    self._lacks_latest, self._rests_until = True, time.monotonic() + _RETRY_SECONDS
                return
            self._lacks_latest &= is_resting
            if checkpoint is None:
                return

    def _store(self, checkpoint: Checkpoint | None) -> None:
        self._read_events()
        if not (files := self._files or self._open()):
            return
        for event in self._events:
            self._apply(files, event)
        # Another writer would have to read the end too.
        files.record.cursor, self._events = self._cursor - bool(self._end), []
        try:
            if checkpoint and not files.has(checkpoint):
                self._add_checkpoint(files := self._checked(files), checkpoint)
        finally:
            if self._files:
                self._commit(files)

    def _read_events(self) -> None:
        while True:
            self._cursor, added = self._source.events(self._cursor)
            if not added:
                return
            self._events += added
            self._is_running |= events.StateChanged(State.RUNNING) in added
            self._end = next((each for each in added if isinstance(each, events.Ended)), self._end)

    def _open(self) -> RunFiles | None:
        """None while a resumed run has yet to reach its checkpoint. It may turn out not to fit."""
        spec, folder = self._spec, folder_at(self._storage.folder)
        found, new = read_record(folder), new_record(spec)
        if not found:
            files = RunFiles(folder, new)
        elif found.run == spec.id:
            # An earlier writer's, or that of the kernel which made the fork.
            files = RunFiles(folder, replace(found, writer=new.writer))
            files.record.state = State.RUNNING if found.state == INTERRUPTED else found.state
            self._cursor, self._events = found.cursor, []
            self._read_events()
        elif not spec.origin or found.run != spec.origin.run:
            raise _TakenOverError
        elif self._is_running:
            files = _rewound(RunFiles(folder, found), new, spec.origin)
        else:
            return None
        files.add_spec(spec)
        files.commit()
        self._files = files
        files.remove_leftovers()
        return files

    def _apply(self, files: RunFiles, event: Event) -> None:
        record = files.record
        before = record.state, record.epoch
        if line := journal.line_of(event):
            files.pages.add(line)
        match event:
            case events.Scalars():
                self._losses.add(event)
            case events.StateChanged(state):
                record.state = state
            case events.Formed(ranks, workers):
                record.ranks, record.workers = max(record.ranks, ranks), workers
            case events.Progress(completed, epoch, epochs):
                record.epoch = completed
                record.epochs = epochs and completed - epoch + epochs
        self._is_changed |= before != (record.state, record.epoch)

    def _checked(self, files: RunFiles) -> RunFiles:
        """Before each change: the folder may have been taken over, or deleted."""
        found = read_record(files.folder)
        if found and found.writer != files.record.writer:
            self._files = None
            raise _TakenOverError
        if not found:
            self._say(
                f"The stored run {files.folder.place} was deleted while it trained. It is stored "
                "again from here on, without its earlier epochs."
            )
            again = RunFiles(files.folder, replace(files.record, journal=[], checkpoints=[]))
            again.pages = files.pages
            again.add_spec(self._spec)
            again.commit()
            self._files = files = again
        return files

    def _add_checkpoint(self, files: RunFiles, checkpoint: Checkpoint) -> None:
        began, losses = time.monotonic(), self._losses.at(checkpoint.counts)
        with files.or_nothing():
            files.add_checkpoint(checkpoint, self._source.read, losses, self._storage.keep_bytes)
        self._is_changed = True
        if (taken := time.monotonic() - began) > _SLOW_SECONDS:
            self._rests_until = time.monotonic() + _REST * taken

    def _commit(self, files: RunFiles) -> None:
        is_due = time.time() - files.record.updated > HEARTBEAT_SECONDS
        if self._is_changed or files.pages.has_news or is_due:
            self._checked(files).commit()
            self._is_changed = False

    def _report(self, reason: str) -> None:
        text = (
            f"{CANNOT_STORE} in {self._storage.folder}: {reason}. What is there stays, "
            "and training goes on."
        )
        if text not in self.problems:
            self.problems.append(text)
            self._say(text)
