"""The connection to one other rank. It carries a message each way at once, and never blocks."""

import select
import socket
import struct
import threading
from collections import deque

import numpy as np

# The collective's key, and where the bytes begin in the sender's shared memory.
_HEADER = struct.Struct("!IQ")
_NOTHING = np.empty(0, np.uint8)


class RankLostError(Exception):
    pass


class Link:
    def __init__(self, connection: socket.socket, memory: np.ndarray | None, shares: bool) -> None:
        """`memory` is the other rank's, if this one can read it. `shares` says the converse."""
        connection.setblocking(False)
        self.connection, self._memory, self.shares = connection, memory, shares
        self._unsent: deque[memoryview] = deque()
        self._unfilled: deque[memoryview] = deque()
        self._header = bytearray(_HEADER.size)
        self._due: tuple[int, int, np.ndarray | None] | None = None
        self._received = _NOTHING

    def send(self, key: int, data: np.ndarray, offset: int) -> None:
        """With `shares`, the data already lies at `offset`."""
        self._unsent.append(memoryview(_HEADER.pack(key, offset)))
        if not self.shares and data.size:
            self._unsent.append(data.data)

    def expect(self, key: int, size: int, buffer: np.ndarray | None) -> None:
        """Bytes that come over the connection go to `buffer`, or else to a new one."""
        self._unfilled.append(memoryview(self._header))
        self._due = key, size, buffer

    def advance(self) -> int:
        """Returns the events that it must wait for, if any."""
        try:
            return self._write() | self._read()
        except OSError:
            raise RankLostError("Another rank has gone.") from None

    def take(self) -> np.ndarray:
        received, self._received = self._received, _NOTHING
        return received

    def _write(self) -> int:
        while self._unsent:
            try:
                _drop(self._unsent, self.connection.sendmsg(self._unsent))
            except BlockingIOError:
                return select.POLLOUT
        return 0

    def _read(self) -> int:
        while self._unfilled:
            try:
                count = self.connection.recv_into(self._unfilled[0])
            except BlockingIOError:
                return select.POLLIN
            if not count:
                raise ConnectionResetError
            _drop(self._unfilled, count)
            if self._due and not self._unfilled:
                due, self._due = self._due, None
                self._open_message(*due)
        return 0

    def _open_message(self, key: int, size: int, buffer: np.ndarray | None) -> None:
        their_key, offset = _HEADER.unpack(self._header)
        if their_key != key:
            # The scheduler sees that the ranks are in different places, and names the line.
            threading.Event().wait()
        if self._memory is not None:
            self._received = self._memory[offset : offset + size]
        else:
            self._received = np.empty(size, np.uint8) if buffer is None else buffer
            self._unfilled.extend([self._received.data] if size else [])


def _drop(views: deque[memoryview], count: int) -> None:
    while count:
        first = views.popleft()
        if len(first) > count:
            views.appendleft(first[count:])
        count -= min(len(first), count)
