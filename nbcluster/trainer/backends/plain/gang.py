"""The ranks of a run, each with a socket to rank 0. Only controls and shared files pass."""

import socket
import struct
import threading
import time
import zlib
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.core import peers, port_filter

_NUMBER = struct.Struct("!I")
_RETRY_SECONDS = 0.02


class RankLostError(Exception):
    pass


class Gang:
    def __init__(self, rank: int, links: list[Connection]) -> None:
        self._rank, self._links = rank, links
        self._latest = (0, 0)

    def device_names(self) -> list[str]:
        return ["CPU:0"]

    def broadcast(self, values: list[float]) -> list[float]:
        own = np.array(values, float)
        return list(self.sum_ranks(np.zeros_like(own) if self._rank else own, "controls").tolist())

    def sum_ranks(self, values: Any, purpose: str = "") -> np.ndarray:
        total = np.array(values)
        if not self._links:
            return total
        key = zlib.crc32(f"{purpose} {total.shape} {total.dtype}".encode())
        self._latest = (self._latest[0] + 1, key)
        try:
            return self._ask(total, key) if self._rank else self._answer(total, key)
        except (EOFError, OSError):
            raise RankLostError("Another rank has gone.") from None

    def last_collective(self) -> tuple[int, int]:
        return self._latest

    def tally(self) -> int | None:
        return self._latest[0]

    def _ask(self, own: np.ndarray, key: int) -> np.ndarray:
        self._links[0].send_bytes(_NUMBER.pack(key) + own.tobytes())
        return np.frombuffer(self._links[0].recv_bytes(), own.dtype).reshape(own.shape)

    def _answer(self, total: np.ndarray, key: int) -> np.ndarray:
        for message in (link.recv_bytes() for link in self._links):
            if _NUMBER.unpack_from(message) != (key,):
                # The scheduler sees that the ranks are in different places, and names the line.
                threading.Event().wait()
            total += np.frombuffer(message[_NUMBER.size :], total.dtype).reshape(total.shape)
        for link in self._links:
            link.send_bytes(total.tobytes())
        return total


def form_gang(order: Execute) -> Gang:
    if order.spec.strategy == "none" or len(order.peers) == 1:
        return Gang(0, [])
    deadline = time.monotonic() + order.spec.limits.start_seconds
    sockets = [_dial(order, deadline)] if order.rank else _accept(order, deadline)
    for each in sockets:
        each.settimeout(None)
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Gang(order.rank, [Connection(each.detach()) for each in sockets])


def _dial(order: Execute, deadline: float) -> socket.socket:
    while True:
        try:
            link = socket.create_connection(peers.addresses(order)[0], timeout=2)
            link.sendall(_NUMBER.pack(order.rank))
        except OSError as error:
            if time.monotonic() > deadline:
                raise peers.unreachable(order, 0, error) from None
            time.sleep(_RETRY_SECONDS)
        else:
            return link


def _accept(order: Execute, deadline: float) -> list[socket.socket]:
    addresses, links = peers.addresses(order), dict[int, socket.socket]()
    with socket.socket(socket.AF_INET6 if ":" in addresses[0][0] else socket.AF_INET) as listener:
        port_filter.guard(listener, [host for host, _ in addresses])
        # The worker holds the port for it.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(addresses[0])
        listener.listen(len(addresses))
        while absent := sorted(set(range(1, len(addresses))) - links.keys()):
            try:
                listener.settimeout(max(deadline - time.monotonic(), _RETRY_SECONDS))
                link, _ = listener.accept()
                link.settimeout(listener.gettimeout())
                greeting = link.recv(_NUMBER.size, socket.MSG_WAITALL)
            except TimeoutError:
                raise peers.unreachable(order, absent[0], "it never came to rank 0") from None
            # Workers also knock here, to see whether their link is up.
            if greeting in map(_NUMBER.pack, absent):
                links[_NUMBER.unpack(greeting)[0]] = link
            else:
                link.close()
    return [link for _, link in sorted(links.items())]
