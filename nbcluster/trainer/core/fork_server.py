"""Importing a framework once, and forking a trainer from that for each gang.

No cell, value or seed ever comes to this process. Packages and variables do, and then it serves
only runs that have the same ones, so a trainer inherits nothing of another user's.
"""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from nbcluster.protocol.forking import Exited, Forked, FromForkServer, Imported
from nbcluster.protocol.frames import NATIVE_LOGS, PULSE_SECONDS, frame
from nbcluster.protocol.orders import Pulse

_ACCELERATORS = ("/dev/nvidia", "/dev/kfd", "/dev/dxg", "/dev/accel", "/dev/vfio")


class _ImportLog:
    """Notes what is looked for. A library that tries an optional import remembers the outcome."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        self.names.add(name)


class ForkServer:
    def __init__(self, worker: socket.socket) -> None:
        # No child may hide this process's death from the worker.
        worker.set_inheritable(False)
        os.register_at_fork(after_in_child=worker.close)
        self._worker = worker
        self._trainers: set[int] = set()
        self._imports = _ImportLog()

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Meanwhile the worker hears that we are alive, and its death ends us."""

        def pulse() -> None:
            while not done.wait(PULSE_SECONDS):
                self._say(Pulse())

        done = threading.Event()
        (thread := threading.Thread(target=pulse)).start()
        sys.meta_path.insert(0, self._imports)
        try:
            yield
        finally:
            sys.meta_path.remove(self._imports)
            done.set()
            thread.join()

    def serve(self) -> socket.socket:
        """Returns in each new trainer, with its socket to the worker, and never in the server."""
        self._say(Imported(obstacle := obstacle_to_forking(), [*self._imports.names, *sys.modules]))
        with _child_exits() as exits:
            sources = [self._worker, exits]
            while self._worker in sources or self._trainers:
                if exits in select.select(sources, [], [])[0]:
                    exits.recv(4096)
                    self._reap()
                elif not (descriptors := socket.recv_fds(self._worker, 1, 2)[1]):
                    sources.remove(self._worker)
                elif obstacle:
                    self._say(Forked(os.getpid()))
                    return _move_in(*descriptors)
                elif pid := os.fork():
                    self._trainers.add(pid)
                    self._say(Forked(pid))
                    for descriptor in descriptors:
                        os.close(descriptor)
                else:
                    os.setsid()
                    return _move_in(*descriptors)
        os._exit(0)

    def _reap(self) -> None:
        for pid in list(self._trainers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._trainers.remove(pid)
                self._say(Exited(pid, os.waitstatus_to_exitcode(status)))

    def _say(self, message: FromForkServer) -> None:
        try:
            self._worker.sendall(frame(message))
        except OSError:
            # The worker is gone, which each trainer sees by itself.
            os._exit(0)


def obstacle_to_forking() -> str | None:
    """A child has none of its parent's threads, and cannot use its parent's accelerator."""
    if sys.platform != "linux":
        return "only Linux's libraries bear it"
    if others := [t.name for t in threading.enumerate() if t is not threading.current_thread()]:
        return f"an import started the thread {others[0]}"
    opened = (str(link.resolve()) for link in Path("/proc/self/fd").iterdir())
    device = next((path for path in opened if path.startswith(_ACCELERATORS)), None)
    return device and f"an import opened {device}"


@contextlib.contextmanager
def _child_exits() -> Iterator[socket.socket]:
    """A socket that has something to read whenever a child has ended."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            yield reader
        finally:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.set_wakeup_fd(-1)


def _move_in(connection: int, folder: int) -> socket.socket:
    os.fchdir(folder)
    os.close(folder)
    for descriptor, name in enumerate(NATIVE_LOGS.values(), 1):
        with Path(name).open("ab") as log:
            os.dup2(log.fileno(), descriptor)
    return socket.socket(fileno=connection)
