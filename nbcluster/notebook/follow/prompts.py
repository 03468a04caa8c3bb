"""Putting a run's prompts to the user, in the cell that waits for it."""

import _thread
import contextlib
import getpass
import signal
import sys
import threading
from collections.abc import Callable, Iterator

from IPython.core.error import StdinNotImplementedError
from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.connect.connection import Connection
from nbcluster.client.run.tracker import RunTracker
from nbcluster.notebook.shell import in_kernel, in_thread, on_interrupt
from nbcluster.notebook.views.text import CellOutput
from nbcluster.protocol.debugging import Prompt, Reply
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Asked

_POLL_SECONDS = 0.1
NO_FRONT_END = Reply("unanswered", "This front end takes no input.")


def takes_input(shell: InteractiveShell) -> bool:
    """The request for each cell says so, and nbconvert's say no."""
    return bool(getattr(getattr(shell, "kernel", None), "_allow_stdin", True))


def read(shell: InteractiveShell, prompt: Prompt, rank: int) -> Reply:
    """Not through `input`, which a subshell's cell takes from the kernel as it ends."""
    kernel, text = getattr(shell, "kernel", None), f"[rank {rank}] " * bool(rank) + prompt.text
    try:
        if prompt.kind == "password":
            line = getattr(kernel, "getpass", getpass.getpass)(text)
        else:
            line = getattr(kernel, "raw_input", input)(text)
    except StdinNotImplementedError:
        return NO_FRONT_END
    except EOFError:
        return Reply("eof")
    return Reply("line", str(line).encode(errors="replace").decode())


class Prompter:
    def __init__(self, shell: InteractiveShell, connection: Connection, run: RunTracker) -> None:
        self._shell, self._connection, self._run = shell, connection, run

    @property
    def is_waiting(self) -> bool:
        return self._run.record.asked is not None

    def refuse_without_front_end(self) -> None:
        """For a run that no cell will wait for."""
        if not takes_input(self._shell):
            with contextlib.suppress(ClusterError):
                self._connection.answer(self._run.id, None, NO_FRONT_END)

    def ask(self, asked: Asked, output: CellOutput, meanwhile: Callable[[], None]) -> None:
        """Raises KeyboardInterrupt for the user's interrupt. A lost scheduler ends the run."""
        with on_interrupt(signal.default_int_handler), contextlib.suppress(ClusterError):
            # A kernel that attaches also sees those of long ago.
            if not (prompt := self._connection.prompt(self._run.id, asked.number)):
                return
            output.before_prompt(prompt.output)
            reply = None
            with self._while_open(asked, meanwhile):
                reply = read(self._shell, prompt, asked.rank)
            if reply:
                self._connection.answer(self._run.id, asked.number, reply)
            else:
                box = " If its box still shows, press Enter there." * in_kernel(self._shell)
                output.say(f"The run no longer waits for this answer.{box}")

    @contextlib.contextmanager
    def _while_open(self, asked: Asked, meanwhile: Callable[[], None]) -> Iterator[None]:
        """Only a signal ends the wait for a line. So in a subshell, the line must still come."""
        is_main = threading.current_thread() is threading.main_thread()
        done, withdrawn, watched = threading.Event(), threading.Event(), threading.Event()

        def watch() -> None:
            try:
                while not done.wait(_POLL_SECONDS):
                    meanwhile()
                    if is_main and self._run.record.asked != asked:
                        withdrawn.set()
                        _interrupt_main()
                        return
            finally:
                watched.set()

        def interrupt(*_: object) -> None:
            if not done.is_set():
                done.set()
                raise KeyboardInterrupt

        with on_interrupt(interrupt):
            try:
                in_thread(watch)
                yield
                done.set()
            except KeyboardInterrupt:
                if not withdrawn.is_set():
                    raise
            finally:
                done.set()
                # Its signal must not be taken for the user's.
                watched.wait()


def _interrupt_main() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main()
    else:
        # A real signal, which also ends a read from the terminal.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
