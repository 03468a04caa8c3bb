"""What a worker and its trainer share: a socket of framed messages, and a folder."""

import asyncio
import contextlib
import os
import struct
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Any

from nbcluster.protocol.message import decode, encode

HEADER = struct.Struct("!Q")
PULSE_SECONDS = 0.5
LOG_TAIL_BYTES = 3000

# In the trainer's folder. All that it writes below Python's sys.stdout and sys.stderr.
NATIVE_LOGS = {"stdout": "stdout.log", "stderr": "stderr.log"}


def checkpoint_folder(trainer_folder: Path, number: int) -> Path:
    """The trainer fills it with blobs, and the worker deletes it once they are sent."""
    return trainer_folder / f"checkpoint-{number}"


def frame(message: object) -> bytes:
    body = encode(message)
    return HEADER.pack(len(body)) + body


async def read_frames(reader: asyncio.StreamReader, kind: Any) -> AsyncIterator[Any]:
    """Until the other side has gone."""
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            (length,) = HEADER.unpack(await reader.readexactly(HEADER.size))
            yield decode(await reader.readexactly(length), kind)


def last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
    tail = log.read().decode(errors="replace").strip()
    return f" Its last output:\n{tail}" if tail else ""
