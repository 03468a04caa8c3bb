"""IPython's shell: whether it is a kernel, its interrupts, and threads that write to it."""

import asyncio
import contextlib
import contextvars
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.startup_noise import NoiseFilter


def in_kernel(shell: InteractiveShell) -> bool:
    return getattr(shell, "kernel", None) is not None


@contextlib.contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    """In a cell that awaits, ipykernel would cancel us at one interrupt and ignore the rest."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def interrupted(message: str) -> KeyboardInterrupt:
    error = KeyboardInterrupt(message)
    # Our own frames would tell the user nothing.
    error._render_traceback_ = lambda: [f"KeyboardInterrupt: {message}"]  # type: ignore[attr-defined]
    return error


@contextlib.contextmanager
def interruptible(message: str) -> Iterator[None]:
    """An interrupt ends the work at once, and shows this in place of our frames."""
    try:
        with on_interrupt(signal.default_int_handler):
            yield
    except KeyboardInterrupt as error:
        raise (error if hasattr(error, "_render_traceback_") else interrupted(message)) from None


def hide_startup_noise() -> None:
    """ipykernel's thread copies native output to the cell, and all of it to Jupyter's log."""
    _filter_stderr()
    # As this cell ends, IPython 9 puts back the stream's `write` as it found it.
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop().call_soon(_filter_stderr)


def _filter_stderr() -> None:
    stream: Any = sys.stderr
    copier = getattr(stream, "watch_fd_thread", None)
    if copier and not hasattr(stream.write, "hides_noise"):
        write, noise = stream.write, NoiseFilter()

        def filtered(text: str) -> Any:
            if threading.current_thread() is copier and not (text := noise.feed(text)):
                return 0
            return write(text)

        vars(filtered)["hides_noise"] = True
        stream.write = filtered


def in_thread(work: Callable[[], None]) -> None:
    # ipykernel takes from the context which cell an output belongs to, and a comm's subshell.
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(work,), name="nbcluster", daemon=True).start()
