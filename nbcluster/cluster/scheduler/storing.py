"""The scheduler's part in storing runs. It writes those whose folder it can reach, and holds each
checkpoint until the run's writer, here or in a kernel, has taken it."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nbcluster.cluster.scheduler.blob_store import SchedulerBlobs
from nbcluster.cluster.scheduler.records import Record
from nbcluster.protocol.blobs import Span
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.events import Checkpointed, Ended, Event, Notice
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.spec import Blob
from nbcluster.store.folder import DRAFT, LocalFolder, folder_at
from nbcluster.store.writer import RunWriter, SourceLostError, calls_for_storing

T = TypeVar("T")

# Of checkpoints that wait behind a run's latest. Beyond it, the oldest are never stored.
BACKLOG_BYTES, _MOST_WAITING = 2**26, 64
_EVENTS_PER_READ = 500
_CLOSE_SECONDS, _POLL_SECONDS = 10, 0.005


@dataclass
class _Backlog:
    waiting: deque[Checkpoint] = field(default_factory=deque)
    taken: Checkpoint | None = None
    writer: RunWriter | None = None


class Storing:
    def __init__(self, records: Mapping[str, Record], blobs: SchedulerBlobs) -> None:
        self._records, self._blobs = records, blobs
        self._loop = asyncio.get_running_loop()
        self._runs: dict[str, _Backlog] = {}

    def note(self, record: Record, event: Event) -> list[Blob]:
        """For each event of a run. Returns the blobs that need no longer wait."""
        spec, dropped = record.run.spec, list[Blob]()
        if not spec.storage:
            return dropped
        backlog = self._runs.setdefault(spec.id, _Backlog())
        if isinstance(event, Checkpointed) and record.run.checkpoint:
            (waiting := backlog.waiting).append(record.run.checkpoint)
            while len(waiting) > _MOST_WAITING or _size_behind_latest(waiting) > BACKLOG_BYTES:
                dropped += waiting.popleft().blobs
        is_wanted = spec.storage.at_once or calls_for_storing(event)
        if spec.storage.by_scheduler and is_wanted and not backlog.writer:
            backlog.writer = RunWriter(spec, _Source(self, record), self._sayer(record))
        if backlog.writer and isinstance(event, Checkpointed | Ended):
            backlog.writer.wake()
        return dropped

    def forget(self, run: str) -> None:
        self._runs.pop(run, None)

    def needed_blobs(self) -> Iterator[Blob]:
        for backlog in self._runs.values():
            for checkpoint in filter(None, (backlog.taken, *backlog.waiting)):
                yield from checkpoint.blobs

    async def close(self) -> None:
        writers = [backlog.writer for backlog in self._runs.values() if backlog.writer]
        await asyncio.gather(*(_within(_CLOSE_SECONDS, each.ask(close=True)) for each in writers))

    async def can_store(self, folder: str, probe: str) -> bool:
        """Whether it finds the kernel's file there, as its own user's, and can remove it."""
        return bool(DRAFT.fullmatch(probe)) and await asyncio.to_thread(_take, folder, probe)

    async def next_checkpoint(self, run: str, or_latest: bool) -> bytes:
        backlog, record = self._runs.get(run, _Backlog()), self._records.get(run)
        done, latest = backlog.taken, record.run.checkpoint if record and or_latest else None
        backlog.taken = backlog.waiting.popleft() if backlog.waiting else latest
        answer = encode(backlog.taken)
        if done and record and done is not record.run.checkpoint:
            await self._blobs.discard(done.blobs)
        return answer

    async def stored(self, run: str, seconds: float) -> tuple[bool, list[str]]:
        """Whether its writer here has caught up within that time, and what has gone wrong."""
        writer = self._runs.get(run, _Backlog()).writer
        if writer is None:
            return True, []
        return await _within(seconds, writer.ask()), writer.problems

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """From a writer's thread."""
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except RuntimeError:
            work.close()
            raise SourceLostError from None

    def read(self, spans: list[Span]) -> bytes:
        return self._blobs.read_here(spans)

    def _sayer(self, record: Record) -> Callable[[str], None]:
        async def say(text: str) -> None:
            if not record.end:
                record.add(Notice(text))

        return lambda text: self.call(say(text))


class _Source:
    def __init__(self, storing: Storing, record: Record) -> None:
        self._storing, self._record, self.read = storing, record, storing.read

    def events(self, since: int) -> tuple[int, list[Event]]:
        async def read() -> tuple[int, list[bytes]]:
            return self._record.log.read(since, _EVENTS_PER_READ)

        cursor, added = self._storing.call(read())
        return cursor, [decode(event, Event) for event in added]

    def next_checkpoint(self, *, or_latest: bool) -> Checkpoint | None:
        answer = self._storing.call(self._storing.next_checkpoint(self._record.run.id, or_latest))
        found: Checkpoint | None = decode(answer, Checkpoint | None)
        return found


async def _within(seconds: float, is_done: Callable[[], bool]) -> bool:
    """Waiting in a thread would take it from the few that the writers themselves need."""
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    return is_done()


def _size_behind_latest(waiting: deque[Checkpoint]) -> int:
    blobs = {blob for checkpoint in waiting for blob in checkpoint.blobs}
    return sum(blob.size for blob in blobs.difference(waiting[-1].blobs))


def _take(place: str, probe: str) -> bool:
    try:
        folder = folder_at(place)
        # Another user's files could be neither pruned nor deleted from the notebook.
        if isinstance(folder, LocalFolder) and (folder.path / probe).stat().st_uid != os.getuid():
            return False
        folder.read(probe)
        folder.remove(probe)
    except OSError:
        return False
    return True
