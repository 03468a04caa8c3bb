"""Takes the page's messages to nbcluster off the kernel's queue, where they would wait for a cell.

ipykernel has no hook for this, so we stand in front of the callback of its shell socket. From
version 7 a thread of its own reads that socket. Before, the main thread does, when it has time.
"""

import contextlib
import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

import zmq

from nbcluster.notebook.shell import in_thread

logger = logging.getLogger(__name__)

Message = dict[str, Any]

# What a reloaded page must learn before it shows any widget.
_QUESTIONS = ("kernel_info_request", "comm_info_request")
# ipykernel 7.4 delivers these by itself while a cell awaits.
_COMM_MESSAGES = ("comm_open", "comm_msg", "comm_close")

# By comm: what takes its messages, in any thread.
listeners: dict[str, Callable[[Message], None]] = {}
_inbox: "_Inbox | None" = None


def install(kernel: Any) -> None:
    """In a kernel of another kind, messages wait their turn, and the panel says so."""
    global _inbox
    if forward := getattr(getattr(kernel, "shell_stream", None), "_recv_callback", None):
        _inbox = _Inbox(kernel, forward)


@contextlib.contextmanager
def while_cell_waits() -> Iterator[Callable[[], None]]:
    """The kernel's state is then at rest. A cell that blocks calls what this gives, to listen."""
    if _inbox is None or threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    _inbox.set_waiting(True)
    try:
        yield _inbox.read_socket
    finally:
        _inbox.set_waiting(False)


class _Inbox:
    def __init__(self, kernel: Any, forward: Callable[[list[Any]], Any]) -> None:
        self._kernel, self._stream, self._forward = kernel, kernel.shell_stream, forward
        self._has_thread = bool(getattr(kernel, "shell_channel_thread", None))
        # The request of the cell that waits.
        self._waiting: Message | None = None
        self._lock = threading.RLock()
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        if self._has_thread:
            # A control waits for the scheduler, which the socket's thread must not.
            in_thread(self._work)
        self._stream.on_recv(self._receive, copy=False)

    def set_waiting(self, is_waiting: bool) -> None:
        with self._lock:
            self._waiting = self._kernel.get_parent("shell") if is_waiting else None

    def read_socket(self) -> None:
        if not self._has_thread:
            self._stream.flush()

    def _receive(self, frames: list[Any]) -> Any:
        session = self._kernel.session
        try:
            sender, parts = session.feed_identities(frames, copy=False)
            # This checks the signature, and without the content does not use it up.
            peeked = session.deserialize(parts, content=False, copy=False)
            kind = peeked["msg_type"]
            comm = session.unpack(peeked["content"])["comm_id"] if kind == "comm_msg" else None
            listener = listeners.get(comm or "")
        except Exception:
            # The kernel reports it.
            return self._forward(frames)
        with self._lock:
            is_early = kind in _QUESTIONS or (kind in _COMM_MESSAGES and not self._has_thread)
            if not (listener or (self._waiting and is_early)):
                return self._forward(frames)
            message = session.deserialize(parts, content=True, copy=False)
            work = partial(listener or partial(self._dispatch, sender), message)
            if not self._has_thread:
                with self._as_parent(sender, message):
                    _attempt(work)
            elif listener:
                self._chores.put(work)
            else:
                _attempt(work)
            self._report(message)
        return None

    def _dispatch(self, sender: list[bytes], message: Message) -> None:
        result = self._kernel.shell_handlers[message["msg_type"]](self._stream, sender, message)
        if inspect.iscoroutine(result):
            # These handlers await nothing.
            with contextlib.suppress(StopIteration):
                result.send(None)
        self._stream.flush(zmq.POLLOUT)

    def _report(self, message: Message) -> None:
        """A page waits for a request's "idle", but must not take the kernel for idle."""
        if message["msg_type"] in _QUESTIONS or not (self._has_thread or self._waiting):
            for state, parent in (("idle", message), ("busy", self._waiting)):
                if parent:
                    content = {"execution_state": state}
                    self._kernel.session.send(self._kernel.iopub_socket, "status", content, parent)

    @contextlib.contextmanager
    def _as_parent(self, sender: list[bytes], message: Message) -> Iterator[None]:
        kernel = self._kernel
        before = kernel._parent_ident["shell"], kernel.get_parent("shell")  # noqa: SLF001
        kernel.set_parent(sender, message, "shell")
        try:
            yield
        finally:
            kernel.set_parent(*before, "shell")

    def _work(self) -> None:
        while True:
            _attempt(self._chores.get())


def _attempt(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:
        logger.exception("A message from the page could not be handled")
