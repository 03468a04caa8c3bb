"""A trainer's end of the socket to its worker."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from nbcluster.protocol.controls import Control
from nbcluster.protocol.debugging import DebuggingOrder
from nbcluster.protocol.frames import HEADER, PULSE_SECONDS, frame
from nbcluster.protocol.message import decode
from nbcluster.protocol.orders import (
    Abort,
    Execute,
    FromTrainer,
    Importing,
    Provided,
    Pulse,
    Regroup,
    Stored,
    ToTrainer,
)

Inbox = SimpleQueue[Control | Regroup]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        self._socket = connection
        self.on_abort: Callable[[], None] = lambda: None
        self.on_stored: Callable[[], None] = lambda: None
        self.on_debugging: Callable[[DebuggingOrder], None] = lambda order: None
        self._sending = threading.Lock()
        self._cells: SimpleQueue[tuple[Execute, Inbox]] = SimpleQueue()
        self._answers: SimpleQueue[Provided] = SimpleQueue()
        # A child that the cell forks must not hide this process's death from the worker.
        os.register_at_fork(after_in_child=self._let_go)
        threading.Thread(target=self._receive, name="channel", daemon=True).start()
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def next_cell(self) -> tuple[Execute, Inbox]:
        """Wait for a cell. The controls for its run arrive in the inbox."""
        return self._cells.get()

    def send(self, report: FromTrainer) -> None:
        data = frame(report)
        with self._sending:
            self._socket.sendall(data)

    def ask(self, question: Importing) -> Provided:
        """One at a time."""
        self.send(question)
        return self._answers.get()

    def _pulse(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.send(Pulse())
                time.sleep(PULSE_SECONDS)

    def _let_go(self) -> None:
        if (descriptor := self._socket.detach()) >= 0:
            os.close(descriptor)

    def _receive(self) -> None:
        inbox = Inbox()
        try:
            with contextlib.suppress(OSError), self._socket.makefile("rb") as stream:
                while header := stream.read(HEADER.size):
                    message = decode(stream.read(*HEADER.unpack(header)), ToTrainer)
                    if isinstance(message, Execute):
                        self._cells.put((message, inbox := Inbox()))
                    elif isinstance(message, Abort):
                        threading.Thread(target=self.on_abort, daemon=True).start()
                    elif isinstance(message, Provided):
                        self._answers.put(message)
                    elif isinstance(message, Stored):
                        self.on_stored()
                    elif isinstance(message, DebuggingOrder):
                        self.on_debugging(message)
                    else:
                        inbox.put(message if isinstance(message, Regroup) else message.control)
        finally:
            # The worker is gone. The group includes whatever the cell has started.
            os.killpg(os.getpid(), signal.SIGKILL)
