"""Linking each rank to every other. A rank's port is open only meanwhile, and only to the gang."""

import contextlib
import os
import resource
import socket
import struct
import time
import zlib

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.core import peers, port_filter
from nbcluster.trainer.core.collective import shared_memory
from nbcluster.trainer.core.collective.all_reduce import SHARED_BYTES, AllReduce
from nbcluster.trainer.core.collective.link import Link, RankLostError

# Which gang, and which of its ranks.
_GREETING = struct.Struct("!II")
_RETRY_SECONDS = 0.02
# Routers forget an idle connection after a few minutes, and a warm gang may wait for hours.
_KEEP_ALIVE_SECONDS = 60


def connect(order: Execute) -> AllReduce:
    if order.spec.strategy == "none" or len(order.peers) == 1:
        return AllReduce()
    _allow_files(len(order.peers))
    deadline = time.monotonic() + order.spec.limits.start_seconds
    with _listen(order) as listener:
        connections = {rank: _dial(order, rank, deadline) for rank in range(order.rank)}
        connections |= _accept(order, listener, deadline)
    try:
        linked = _link(order, connections)
    except OSError:
        raise RankLostError("Another rank has gone.") from None
    os.register_at_fork(after_in_child=linked.let_go)
    return linked


def _allow_files(ranks: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != hard:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + 2 * ranks, hard))


def _greeting(order: Execute, rank: int) -> bytes:
    return _GREETING.pack(zlib.crc32(" ".join(order.peers).encode()), rank)


def _listen(order: Execute) -> socket.socket:
    addresses = peers.addresses(order)
    own = addresses[order.rank]
    listener = socket.socket(socket.AF_INET6 if ":" in own[0] else socket.AF_INET)
    port_filter.guard(listener, [host for host, _ in addresses])
    # The worker holds the port for it.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(own)
    listener.listen(socket.SOMAXCONN)
    return listener


def _dial(order: Execute, rank: int, deadline: float) -> socket.socket:
    while True:
        try:
            connection = socket.create_connection(peers.addresses(order)[rank], timeout=2)
            connection.sendall(_greeting(order, order.rank))
        except OSError as error:
            if time.monotonic() > deadline:
                raise peers.unreachable(order, rank, error) from None
            time.sleep(_RETRY_SECONDS)
        else:
            return connection


def _accept(order: Execute, listener: socket.socket, deadline: float) -> dict[int, socket.socket]:
    absent = {_greeting(order, rank): rank for rank in range(order.rank + 1, len(order.peers))}
    connections = {}
    while absent:
        try:
            listener.settimeout(max(deadline - time.monotonic(), _RETRY_SECONDS))
            connection, _ = listener.accept()
            connection.settimeout(listener.gettimeout())
            connections[absent.pop(_receive(connection, _GREETING.size))] = connection
        except TimeoutError:
            reason = f"it never came to rank {order.rank}"
            raise peers.unreachable(order, min(absent.values()), reason) from None
        except (ConnectionError, KeyError):
            # Workers also knock here, to see whether their link is up.
            continue
    return connections


def _link(order: Execute, connections: dict[int, socket.socket]) -> AllReduce:
    """Each offers its memory to the others, which say whether they can read it."""
    hosts = [host for host, _ in peers.addresses(order)]
    shared, offer = shared_memory.create(SHARED_BYTES)
    for connection in connections.values():
        _tune(connection)
        connection.sendall(offer)
    memories = {}
    for rank, connection in connections.items():
        theirs = _receive(connection, shared_memory.OFFER.size)
        is_near = hosts[rank] == hosts[order.rank]
        memories[rank] = shared_memory.open_offered(theirs) if is_near else None
        connection.sendall(bytes([memories[rank] is not None]))
    links = {
        rank: Link(connection, memories[rank], shares=_receive(connection, 1) == b"\1")
        for rank, connection in connections.items()
    }
    return AllReduce(order.rank, links, shared)


def _tune(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEP_ALIVE_SECONDS)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data
