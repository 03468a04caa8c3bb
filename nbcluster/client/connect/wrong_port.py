"""Finding out what listens at an address that did not answer as a scheduler does."""

import contextlib
import re
import socket
import time

from distributed.comm.addressing import get_address_host_port, unparse_host_port

DEFAULT_PORT = 8786
_SECONDS, _MOST_BYTES = 2, 2**16


def what_listens(address: str) -> str | None:
    """The mix-up and its fix, if it is one that people make."""
    try:
        host, port = get_address_host_port(address)
    except (ValueError, NotImplementedError):
        return None
    answer = _ask(host, port)
    usual = f"tcp://{unparse_host_port(host, DEFAULT_PORT)}"
    if own := re.search(r'"type": "Scheduler".*?"address": "(\w+)://[^"]+:(\d{1,5})"', answer):
        return (
            f"{address} is the port of Dask's dashboard, not of its scheduler. Connect to "
            f"{own[1]}://{unparse_host_port(host, int(own[2]))}."
        )
    if answer.startswith("HTTP/"):
        return (
            f"{address} is a web server, such as Dask's dashboard or Jupyter, not a scheduler. Use "
            f"the address that `dask scheduler` printed, which is usually {usual}."
        )
    if answer.startswith("SSH-"):
        return (
            f"{address} is an SSH server, not a scheduler. To start workers through it, use "
            "`%cluster start ssh HOST`."
        )
    return None


def _ask(host: str, port: int) -> str:
    """For the page on which a dashboard names its scheduler. No proxy may answer in its place."""
    answer, deadline = b"", time.monotonic() + _SECONDS
    with contextlib.suppress(OSError), socket.create_connection((host, port), _SECONDS) as peer:
        peer.sendall(b"GET /json/identity.json HTTP/1.0\r\n\r\n")
        while len(answer) < _MOST_BYTES and time.monotonic() < deadline:
            if not (part := peer.recv(_MOST_BYTES)):
                break
            answer += part
    return answer.decode(errors="replace")
