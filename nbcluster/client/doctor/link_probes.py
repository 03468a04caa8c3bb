"""A worker's side of the network trial. Like `probes`, this file travels as source.

A caller sends the trial's token and one letter. The listener says nothing to anyone else.
"""

import asyncio
import contextlib
import hmac
import os
import socket
import threading
import time
from typing import Any

_GREET, _POUR, _CLOSE = b"g", b"p", b"c"
_CHUNK_BYTES = 2**20
_MOST_BYTES = 2**28
_REQUEST_SECONDS = 10


def listen(token: str, lifetime: float, worker: Any) -> int:
    """On a fresh port of the worker's own address, as a trainer's peers would find it."""
    family = socket.AF_INET6 if ":" in worker.ip else socket.AF_INET
    listener = socket.create_server((worker.ip, 0), family=family, backlog=1024)
    port: int = listener.getsockname()[1]
    serving = _serve(listener, token.encode(), lifetime)
    threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()
    return port


async def _serve(listener: socket.socket, token: bytes, lifetime: float) -> None:
    closed = asyncio.Event()

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError):
            request = await asyncio.wait_for(reader.readexactly(len(token) + 1), _REQUEST_SECONDS)
            if hmac.compare_digest(request[:-1], token):
                if request.endswith(_CLOSE):
                    server.close()
                    closed.set()
                writer.write(request[-1:])
                # Random, because a tunnel may compress.
                chunk = os.urandom(_CHUNK_BYTES) if request.endswith(_POUR) else b""
                while chunk:
                    writer.write(chunk)
                    await writer.drain()
                    await asyncio.sleep(0)
        writer.transport.abort()

    server = await asyncio.start_server(answer, sock=listener, backlog=1024)
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(closed.wait(), lifetime)
    server.close()


def _call(token: str, host: str, port: int, request: bytes, seconds: float) -> socket.socket:
    connection = socket.create_connection((host, port), seconds)
    try:
        connection.sendall(token.encode() + request)
        if connection.recv(1) != request:
            raise OSError("something else answered")
    except OSError:
        connection.close()
        raise
    return connection


def greet(token: str, peers: list[tuple[str, int]], seconds: float) -> list[str]:
    """For each peer, why it cannot be reached; empty if it can."""

    async def exchange(host: str, port: int) -> str:
        reader, writer = await asyncio.open_connection(host, port)
        with contextlib.closing(writer):
            writer.write(token.encode() + _GREET)
            return "" if await reader.read(1) == _GREET else "something else answered"

    async def attempt(host: str, port: int) -> str:
        try:
            return await asyncio.wait_for(exchange(host, port), seconds)
        except asyncio.TimeoutError:  # noqa: UP041 - before Python 3.11 it is not the builtin
            return "timed out"
        except OSError as error:
            # asyncio's own text has the port in it, and equal reasons should merge.
            return os.strerror(error.errno).lower() if error.errno else str(error)

    async def attempt_all() -> list[str]:
        return await asyncio.gather(*(attempt(*peer) for peer in peers))

    return asyncio.run(attempt_all())


def measure(token: str, host: str, port: int, patience: float, seconds: float) -> float:
    """Bytes a second from that peer, counted on arrival, where no buffer can flatter the link."""
    buffer, received = bytearray(_CHUNK_BYTES), 0
    try:
        connection = _call(token, host, port, _POUR, patience)
    except TimeoutError:
        # Even the first byte may share a large packet.
        return 0.0
    with connection:
        began = time.perf_counter()
        with contextlib.suppress(TimeoutError):
            while received < _MOST_BYTES and time.perf_counter() < began + seconds:
                if not (count := connection.recv_into(buffer)):
                    break
                received += count
        return received / (time.perf_counter() - began)


def close(token: str, port: int, worker: Any) -> None:
    _call(token, worker.ip, port, _CLOSE, _REQUEST_SECONDS).close()
