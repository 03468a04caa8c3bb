"""Framing for the socket between a worker and its trainer: a length, then a message."""

import struct

from nbcluster.protocol.message import encode

HEADER = struct.Struct("!Q")

# In the trainer's folder. All that it writes below Python's sys.stdout and sys.stderr.
NATIVE_LOGS = {"stdout": "stdout.log", "stderr": "stderr.log"}


def frame(message: object) -> bytes:
    body = encode(message)
    return HEADER.pack(len(body)) + body
