"""Letting every rank read what rank 0 wrote before a barrier, as on one machine.

Each rank has a folder of its own, but the custom in PyTorch is that rank 0 alone saves or
downloads, and that the others wait at `barrier()` and then read.
"""

import json
from pathlib import Path
from typing import Any

import psutil
import torch

from nbcluster.trainer.backends.torch.gang import Gang
from nbcluster.trainer.core.workspace import Workspace

_CHUNK_BYTES = 2**24


class FileSharing:
    def __init__(self, gang: Gang, workspace: Workspace) -> None:
        self._gang, self._workspace = gang, workspace
        # As at the last barrier.
        self._stamps = workspace.stamps() if gang.ranks > 1 else {}
        # What this rank has written for itself, it keeps.
        self._own: set[str] = set()
        # A checkpoint holds these, or the files that it restores would count as this rank's own.
        self.received: set[str] = set()

    def barrier(self) -> None:
        gang = self._gang
        if gang.ranks == 1:
            return
        listing = json.dumps(sizes).encode() if gang.rank == 0 and (sizes := self._news()) else b""
        (length,) = gang.meet("barrier", [len(listing)])
        if not length:
            return
        sizes = json.loads(self._broadcast(listing, int(length)))
        if gang.rank == 0:
            for path, size in sizes.items():
                self._send(self._workspace.folder / path, size)
            return
        self._own |= self._news().keys() - self.received
        self.received |= sizes.keys() - self._own
        for path, size in sizes.items():
            self._receive(None if path in self._own else self._workspace.folder / path, size)
        self._stamps = self._workspace.stamps()

    def _news(self) -> dict[str, int | None]:
        """The size of each file that is new or changed. A folder has none."""
        before, self._stamps = self._stamps, self._workspace.stamps()
        news = {
            path: stamp[0] if stamp else None
            for path, stamp in self._stamps.items()
            if (path not in before or before[path] != stamp)
            and not Path(path).name.startswith("events.out.tfevents")
            and not (self._workspace.folder / path).is_symlink()
        }
        # One that is still open, such as a log, waits for a later barrier.
        opened = {file.path for file in psutil.Process().open_files()} if news else set()
        for path in [path for path in news if str(self._workspace.folder / path) in opened]:
            del news[path], self._stamps[path]
            self._own.add(path)
        return news

    def _send(self, source: Path, size: int | None) -> None:
        if size is not None:
            with source.open("rb") as file:
                for length in _chunks(size):
                    self._broadcast(file.read(length), length)

    def _receive(self, target: Path | None, size: int | None) -> None:
        if target:
            (target if size is None else target.parent).mkdir(parents=True, exist_ok=True)
        if size is not None:
            # A new file, since the old one may be mapped, as a loaded checkpoint can be.
            if target:
                target.unlink(missing_ok=True)
            with (target or Path("/dev/null")).open("wb") as file:
                for length in _chunks(size):
                    file.write(self._broadcast(b"", length))

    def _broadcast(self, data: bytes, length: int) -> bytearray:
        buffer = bytearray(data.ljust(length, b"\0"))
        tensor: Any = torch.frombuffer(buffer, dtype=torch.uint8)
        self._gang.own_group.broadcast([tensor]).wait()
        return buffer


def _chunks(size: int) -> list[int]:
    return [min(_CHUNK_BYTES, size - start) for start in range(0, size, _CHUNK_BYTES)]
