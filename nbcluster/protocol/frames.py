"""Framing for the socket between a worker and its trainer: a length, then a message."""

import struct
from pathlib import Path

from nbcluster.protocol.message import encode

HEADER = struct.Struct("!Q")

# In the trainer's folder. All that it writes below Python's sys.stdout and sys.stderr.
NATIVE_LOGS = {"stdout": "stdout.log", "stderr": "stderr.log"}


def checkpoint_folder(trainer_folder: Path, number: int) -> Path:
    """The trainer fills it with blobs, and the worker deletes it once they are sent."""
    return trainer_folder / f"checkpoint-{number}"


def frame(message: object) -> bytes:
    body = encode(message)
    return HEADER.pack(len(body)) + body
