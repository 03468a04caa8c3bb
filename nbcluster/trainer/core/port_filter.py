"""Keeping strangers off the ports that collectives use.

TensorFlow's server listens on every interface, and runs any graph that it is sent. PyTorch's store
and Gloo carry pickles. None asks who is calling, so a socket filter on the listening socket drops
all packets but those of the gang's hosts.
"""

import ctypes
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

_SO_ATTACH_FILTER = 26
# Classic BPF. Offsets from _IP_HEADER address the IP header, wherever the packet's data starts.
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000
_SOURCE_OFFSET = {4: 12, 6: 8}


def admit_only(port: int, hosts: Iterable[str]) -> None:
    """For a socket that a library has opened in this process."""
    for descriptor, bound in listeners().items():
        if bound == port:
            with socket.socket(fileno=os.dup(descriptor)) as listener:
                guard(listener, hosts)


def listeners() -> dict[int, int]:
    """This process's listening ports, by file descriptor."""
    process: Any = psutil.Process()
    # Its name before psutil 6.
    connections = getattr(process, "net_connections", None) or process.connections
    return {c.fd: c.laddr.port for c in connections("tcp") if c.status == psutil.CONN_LISTEN}


def guard(listener: socket.socket, hosts: Iterable[str]) -> None:
    """Only Linux has socket filters; elsewhere the port stays open."""
    if sys.platform != "linux":
        return
    instructions = _program({"127.0.0.1", "::1", *hosts})
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    # Where a sandbox refuses filters, the user has been told so at connect.
    with suppress(OSError):
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _program(hosts: set[str]) -> list[tuple[int, int, int, int]]:
    program = []
    for address in map(ipaddress.ip_address, sorted(hosts)):
        words = [word for (word,) in struct.iter_unpack("!I", address.packed)]
        # Each failed test jumps to the next host's block.
        program += [
            (_LOAD_BYTE, 0, 0, _IP_HEADER),
            (_SHIFT_RIGHT, 0, 0, 4),
            (_JUMP_IF_EQUAL, 0, 2 * len(words) + 1, address.version),
        ]
        for index, word in enumerate(words):
            program += [
                (_LOAD_WORD, 0, 0, _IP_HEADER + _SOURCE_OFFSET[address.version] + 4 * index),
                (_JUMP_IF_EQUAL, 0, 2 * (len(words) - index) - 1, word),
            ]
        program.append((_RETURN, 0, 0, 2**32 - 1))
    return [*program, (_RETURN, 0, 0, 0)]
