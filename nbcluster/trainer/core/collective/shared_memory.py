"""Memory that a rank writes, and that the other ranks of its machine read.

It has no name in any folder, so it leaves nothing behind and needs no room in /dev/shm. A reader
opens it through /proc, which only processes of the same user may do.
"""

import contextlib
import mmap
import os
import secrets
import struct
import sys
from pathlib import Path

import numpy as np

# The writer's process, its file descriptor, and a random name.
OFFER = struct.Struct("!II16s")


def create(size: int) -> tuple[np.ndarray | None, bytes]:
    """The bytes, if this system can share any, and what a reader needs to find them."""
    name = secrets.token_bytes(16)
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create(name.hex())
            os.ftruncate(descriptor, size)
            memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
            return memory, OFFER.pack(os.getpid(), descriptor, name)
    return None, OFFER.pack(0, 0, name)


def open_offered(offer: bytes) -> np.ndarray | None:
    """None if the writer is another user, or in another container."""
    process, descriptor, name = OFFER.unpack(offer)
    path = Path(f"/proc/{process}/fd/{descriptor}")
    with contextlib.suppress(OSError):
        if name.hex() in path.readlink().name:
            with path.open("rb") as file:
                return np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    return None
