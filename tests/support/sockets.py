"""Bytes as Linux has counted them at a process's open TCP sockets."""


def _counter():
    # Nested, so that Dask sends it by value to a scheduler that cannot import the tests.
    def socket_bytes():
        """For each socket: its peer's host, the bytes received and the bytes sent."""
        import contextlib
        import os
        import pathlib
        import socket
        import struct

        found = []
        for path in pathlib.Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if path.is_socket():
                    with socket.socket(fileno=os.dup(int(path.name))) as each:
                        info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                        sent, received = struct.unpack_from("QQ", info, 120)
                        found.append((each.getpeername()[0], received, sent))
        return found

    return socket_bytes


socket_bytes = _counter()
