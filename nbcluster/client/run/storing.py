"""The kernel's part in storing a run: it writes those whose folder the scheduler cannot reach."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from weakref import WeakSet

from nbcluster.client.connect.connection import Connection, RunGoneError, SchedulerLostError
from nbcluster.client.dask_client import POLL_SECONDS
from nbcluster.protocol.blobs import Span
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Checkpointed, Ended, Event, Notice
from nbcluster.protocol.spec import RunSpec
from nbcluster.store.folder import folder_at, is_url
from nbcluster.store.reading import Stored
from nbcluster.store.record import Entry
from nbcluster.store.writer import CANNOT_STORE, RunWriter, SourceLostError, calls_for_storing

# A live run's writer may be in the middle of a large checkpoint.
_LIVE_SECONDS, _PATIENCE_SECONDS = 5, 120
_all: WeakSet["RunStoring"] = WeakSet()


class RunStoring:
    def __init__(
        self,
        connection: Connection,
        spec: RunSpec,
        say: Callable[[str], None],
        *,
        writes: bool = True,
    ) -> None:
        """Without `writes`, another kernel does."""
        self._connection, self._spec, self._say = connection, spec, say
        self.storage = spec.storage
        self._writes = writes and bool(spec.storage and not spec.storage.by_scheduler)
        self._writer: RunWriter | None = None
        self._said: set[str] = set()
        self.has_ended = False
        # Whether some writer has yet to catch up with the run's end.
        self.is_busy = False
        _all.add(self)
        if self.storage and self.storage.at_once:
            self.begin()

    @property
    def is_well(self) -> bool:
        return bool(self.storage) and not any(t.startswith(CANNOT_STORE) for t in self._said)

    def begin(self) -> None:
        """Also after the scheduler was lost for a while, which has ended the writer."""
        if not self.storage or self.has_ended:
            return
        self.is_busy = True
        if self._writes and (not self._writer or self._writer.has_lost_source):
            self._writer = RunWriter(self._spec, _Source(self._connection, self._spec), self.say)

    def note(self, event: Event) -> None:
        if calls_for_storing(event):
            self.begin()
        if isinstance(event, Notice) and event.text.startswith(CANNOT_STORE):
            self._said.add(event.text)
        if self._writer and isinstance(event, Checkpointed | Ended):
            self._writer.wake()
        self.has_ended |= isinstance(event, Ended)

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)

    def flush(self, seconds: float = math.inf, *, close: bool = False) -> None:
        """Wait until all that the scheduler has is stored. It can be interrupted."""
        has_ended, deadline = self.has_ended, time.monotonic() + seconds
        while self.is_busy and (left := deadline - time.monotonic()) > 0:
            if self._has_caught_up(min(left, 10 * POLL_SECONDS), close=close, to_end=has_ended):
                self.is_busy = not has_ended
                return

    def _has_caught_up(self, seconds: float, *, close: bool, to_end: bool) -> bool:
        if self._writer:
            return self._writer.flush(seconds, close=close or to_end)
        with contextlib.suppress(ClusterError):
            is_done, problems = self._connection.stored(self._spec.id, seconds)
            for text in problems:
                self.say(text)
            return is_done
        return True

    def open_with(self, epochs: int) -> Stored | None:
        """Once that many are stored. A live run's writer may never quite catch up."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            self.catch_up()
            stored = self.open()
            if not stored or stored.record.epoch >= epochs or time.monotonic() > deadline:
                return stored
            if not (self.is_busy and self.is_well and stored.record.is_live):
                return stored
            time.sleep(POLL_SECONDS)

    def catch_up(self) -> None:
        self.flush(math.inf if self.has_ended else _LIVE_SECONDS)

    def open(self) -> Stored | None:
        return Stored.open(folder_at(self.storage.folder)) if self.storage else None

    def latest_checkpoint(self) -> Entry | None:
        with contextlib.suppress(ClusterError, OSError):
            if (stored := self.open()) and stored.record.checkpoints:
                return stored.record.checkpoints[-1]
        return None

    def copy_event_files(self, logdir: Path) -> None:
        """To a log folder that is a URL, where a file cannot be added to as the run goes."""
        if not self.storage or not is_url(self.storage.folder):
            return
        try:
            target = folder_at(self.storage.folder.rpartition("/")[0])
            for file in logdir.rglob(f"events.out.tfevents.*{self.storage.id}*"):
                target.write(file.relative_to(logdir).as_posix(), [file.read_bytes()])
        except OSError as error:
            self.say(f"The event files stay in {logdir}, as they cannot be copied: {error}")


def flush_all() -> None:
    """Before a folder is read, which should have all that this process has seen of its run."""
    for storing in list(_all):
        storing.catch_up()


@contextlib.contextmanager
def _as_loss() -> Iterator[None]:
    try:
        yield
    except (SchedulerLostError, RunGoneError):
        raise SourceLostError from None


class _Source:
    def __init__(self, connection: Connection, spec: RunSpec) -> None:
        self._connection, self._run = connection, spec.id

    @_as_loss()
    def events(self, since: int) -> tuple[int, list[Event]]:
        return self._connection.events(self._run, since, wait=False)[:2]

    @_as_loss()
    def next_checkpoint(self, *, or_latest: bool) -> Checkpoint | None:
        return self._connection.next_checkpoint(self._run, or_latest=or_latest)

    @_as_loss()
    def read(self, spans: list[Span]) -> bytes:
        return self._connection.read(spans)
