"""Who can reach the collective's port."""

import socket
import sys

import pytest

from nbcluster.trainer.core import port_filter


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has socket filters")
def test_the_collective_port_admits_only_the_gang(cells):
    cells.remote("""
        import psutil, socket, tensorflow
        (port,) = {c.laddr.port for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    """)
    address = ("127.0.0.1", cells["port"])
    socket.create_connection(address, timeout=10).close()
    with pytest.raises(TimeoutError):
        socket.create_connection(address, timeout=0.5, source_address=("127.0.0.2", 0))

    with socket.create_server(("127.0.0.1", 0)) as server:
        port_filter.admit_only(server.getsockname()[1], ["127.0.0.3", "fd00::1"])
        socket.create_connection(server.getsockname(), 10, source_address=("127.0.0.3", 0)).close()
