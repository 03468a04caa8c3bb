"""Keeping a port free for a trainer, which opens it only after importing its framework."""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from distributed.comm.addressing import unparse_host_port


@contextmanager
def reserved_address(ip: str) -> Iterator[str]:
    """Meanwhile Linux gives the port only to a socket that asks for it, with SO_REUSEADDR."""
    with socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET) as holder:
        holder.bind((ip, 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        address: str = unparse_host_port(ip, holder.getsockname()[1])
        if sys.platform != "linux":
            # Elsewhere the holder would shut the trainer out.
            holder.close()
        yield address
