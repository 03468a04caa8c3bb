"""Letting every rank read what rank 0 alone has written, as on one machine."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from nbcluster.trainer.core.workspace import Workspace

_CHUNK_BYTES = 2**24
# In the place of a file's size.
_FOLDER, _DELETED = -1, -2


class Sums(Protocol):
    def sum_ranks(self, values: Any, purpose: str = "") -> np.ndarray:
        """The sum of an array over the ranks. Ranks with different purposes do not meet."""


class FileSharing:
    def __init__(self, gang: Sums, rank: int, ranks: int, workspace: Workspace) -> None:
        self._gang, self._rank, self._ranks, self._workspace = gang, rank, ranks, workspace
        # As at the last meeting.
        self._stamps = workspace.laid_stamps()
        # Of event files, in a library that opens them anew for each write.
        self.open_writers: set[object] = set()

    def share(self, purpose: str) -> None:
        """Meet, and take over what rank 0 has changed since the last meeting. A rank that has
        changed the same file keeps its own."""
        if self._ranks == 1:
            return
        news = self._news() if self._rank == 0 else {}
        listing = json.dumps(news).encode() if news else b""
        if not (length := int(self._gang.sum_ranks([len(listing)], purpose)[0])):
            return
        news = json.loads(b"".join(self._broadcast([listing], length)))
        own = self._news().keys() - self._workspace.received if self._rank else news.keys()
        wanted = np.zeros(_padded(len(news)), np.int64)
        wanted[: len(news)] = [path not in own for path in news]
        takers = self._gang.sum_ranks(wanted)
        sent = {path: size for (path, size), n in zip(news.items(), takers, strict=False) if n}
        total = sum(size for size in sent.values() if size > 0)
        chunks = self._broadcast(self._contents(sent), total)
        if self._rank == 0:
            for _ in chunks:
                pass
        elif sent:
            self._receive(sent, own, chunks)

    def _news(self) -> dict[str, int]:
        """The size of each file that is new or changed, then what is gone, innermost first."""
        folder = self._workspace.folder
        before, self._stamps = self._stamps, self._workspace.stamps()
        news = {
            path: stamp[0] if stamp else _FOLDER
            for path, stamp in self._stamps.items()
            if (path not in before or before[path] != stamp)
            and not (folder / path).is_symlink()
            and (stamp is None or (folder / path).is_file())
        }
        news |= dict.fromkeys(sorted(before.keys() - self._stamps.keys(), reverse=True), _DELETED)
        # One that is open for writing, such as a log, is news again at the next meeting.
        for path in self._in_use(news):
            self._stamps.pop(path, None)
            if self._rank == 0:
                del news[path]
        return news

    def _in_use(self, paths: Collection[str]) -> set[str]:
        logs = {path for path in paths if self.open_writers and "events.out.tfevents" in path}
        opened = psutil.Process().open_files() if len(paths) > len(logs) else []
        written = (file.path for file in opened if getattr(file, "mode", "w") != "r")
        places = (os.path.relpath(path, self._workspace.folder) for path in written)
        return logs | {path for path in places if path in paths}

    def _contents(self, sizes: dict[str, int]) -> Iterator[bytes]:
        for path, size in sizes.items():
            if size > 0:
                with (self._workspace.folder / path).open("rb") as file:
                    for length in _lengths(size):
                        yield file.read(length).ljust(length, b"\0")

    def _broadcast(self, parts: Iterable[bytes], total: int) -> Iterator[bytes]:
        """Rank 0's parts, end to end, so that small files share a collective."""
        parts, pending = iter(parts), bytearray()
        for length in _lengths(total):
            words = np.zeros(_padded(-(-length // 8)), np.int64)
            if self._rank == 0:
                while len(pending) < length:
                    pending += next(parts)
                words.view(np.uint8)[:length] = pending[:length]
                del pending[:length]
            yield self._gang.sum_ranks(words).view(np.uint8)[:length].tobytes()

    def _receive(self, sizes: dict[str, int], own: set[str], chunks: Iterator[bytes]) -> None:
        pending = memoryview(b"")
        for path, size in sizes.items():
            target = Path(os.devnull) if path in own else self._workspace.folder / path
            if path not in own:
                self._make_room(target, size)
                self._workspace.received.add(path)
            if size >= 0:
                with target.open("wb") as file:
                    while size:
                        pending = pending or memoryview(next(chunks))
                        written = file.write(pending[:size])
                        pending, size = pending[written:], size - written
        stamps = self._workspace.stamps()
        self._stamps = {p: stamps[p] for p in stamps if p in self._stamps or p in sizes}

    @staticmethod
    def _make_room(target: Path, size: int) -> None:
        if not target.is_dir() or target.is_symlink():
            # A new file, since the old one may be mapped, as a loaded checkpoint can be.
            target.unlink(missing_ok=True)
        elif size == _DELETED:
            # It stays if this rank has files of its own there.
            with suppress(OSError):
                target.rmdir()
        if size != _DELETED:
            (target if size == _FOLDER else target.parent).mkdir(parents=True, exist_ok=True)


def _lengths(size: int) -> list[int]:
    return [min(_CHUNK_BYTES, size - start) for start in range(0, size, _CHUNK_BYTES)]


def _padded(count: int) -> int:
    """To few distinct sizes, since TensorFlow keeps a record of each."""
    return max(512, 1 << (count - 1).bit_length())
