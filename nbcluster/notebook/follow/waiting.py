"""Following a run from its cell, until its results are in the notebook."""

import asyncio
import contextlib
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from nbcluster import settings
from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.tracker import RunTracker
from nbcluster.notebook.views.text import CellOutput, TextProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import ClearOutput, Display, Ended, Event, Output, State

if TYPE_CHECKING:
    from nbcluster.notebook.panel import Panel

POLL_SECONDS = 0.02
# Jupyter interrupts a kernel just before it asks it to shut down, and that must not stop a run.
SHUTDOWN_SECONDS = 0.5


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


def shows_widgets(shell: InteractiveShell) -> bool:
    if not (in_kernel(shell) and settings.get("widgets")):
        return False
    # Here and below, because a terminal never needs the widget libraries.
    from nbcluster.notebook.panel import frontend_is_built

    return frontend_is_built()


def panel_for(shell: InteractiveShell, run: RunTracker, *, controls_work: bool) -> "Panel | None":
    if not shows_widgets(shell):
        return None
    from nbcluster.notebook.panel import Panel

    return Panel(run.name, run_handle(run), controls_work=controls_work)


class View(Protocol):
    def show(self) -> None: ...
    def close(self) -> None: ...


class Waiting(ABC):
    """The first interrupt stops training and keeps the results. The second kills the work."""

    _noun = "run"
    _view: View

    def __init__(self, name: str, stop: Callable[[], None], kill: Callable[[], None]) -> None:
        self._stop, self._kill = stop, kill
        self._output = CellOutput(name)
        self._interrupts = self._answered = 0
        self._interrupted = 0.0

    def block(self) -> object:
        with self._watching():
            while not self._poll(POLL_SECONDS):
                pass
        return self._finish()

    async def wait(self) -> object:
        """While this awaits, the kernel delivers the panel's clicks."""
        with self._watching():
            while not self._poll(0):
                try:
                    await asyncio.sleep(POLL_SECONDS)
                except asyncio.CancelledError:
                    if not _is_shutting_down():
                        self._kill()
                    raise
        return self._finish()

    @abstractmethod
    def _follow(self, wait: float) -> bool:
        """Show what is new, and return whether the work has ended."""

    @abstractmethod
    def _abandon(self) -> None:
        """End the work here, whether or not the scheduler answers."""

    @abstractmethod
    def _deliver(self) -> object:
        """Put the results in the notebook, and return the cell's value."""

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        self._view.show()
        try:
            with on_interrupt(self._count_interrupt):
                yield
        finally:
            self._output.close()
            self._view.close()

    def _count_interrupt(self, *_: object) -> None:
        self._interrupts += 1
        self._interrupted = time.monotonic()

    def _poll(self, wait: float) -> bool:
        is_meant = self._interrupts > 1 or time.monotonic() > self._interrupted + SHUTDOWN_SECONDS
        if self._answered < self._interrupts and is_meant and not _is_shutting_down():
            self._answered = self._interrupts
            self._answer_interrupt()
        return self._follow(wait)

    def _answer_interrupt(self) -> None:
        # In a thread, so that a scheduler that has hung cannot hold up the next interrupt.
        if self._interrupts == 1:
            self._output.say(
                f"Stopping; the results will come back. Interrupt again to kill the {self._noun}."
            )
            threading.Thread(target=_quietly, args=(self._stop,), daemon=True).start()
        else:
            killing = threading.Thread(target=_quietly, args=(self._kill,), daemon=True)
            killing.start()
            killing.join(1)
            self._abandon()

    def _finish(self) -> object:
        if self._interrupts > 1:
            raise interrupted(
                f"The {self._noun} was killed. The notebook's variables are as they were."
            )
        last = self._deliver()
        if self._interrupts:
            raise interrupted("Training was stopped. The cell's results are in the notebook.")
        return last


class WaitingCell(Waiting):
    """A cell that waits for one run."""

    _view: "Panel | TextProgress"

    def __init__(self, shell: InteractiveShell, run: RunTracker, *, awaits: bool) -> None:
        super().__init__(run.name, run.stop, run.kill)
        self._shell, self._run = shell, run
        panel = panel_for(shell, run, controls_work=awaits)
        self._view = panel or TextProgress(run.name, self._output)
        self._clear_is_due = False
        self._seen = 0

    def _follow(self, wait: float) -> bool:
        events = self._run.events_from(self._seen, wait)
        self._seen += len(events)
        for event in events:
            self._show(event)
        self._view.update(events)
        return bool(events) and isinstance(events[-1], Ended)

    def _show(self, event: Event) -> None:
        """Clearing removes the panel too, so it is shown again.

        That would set off a `clear_output(wait=True)`, so we hold it until the cell's next output.
        """
        match event:
            case ClearOutput(wait=True):
                self._clear_is_due = True
            case ClearOutput():
                self._clear()
            case Output(rank=0) | Display(update=False) if self._clear_is_due:
                self._clear()
                self._output.show(event)
            case _:
                self._output.show(event)

    def _clear(self) -> None:
        self._clear_is_due = False
        self._output.show(ClearOutput(wait=not isinstance(self._view, TextProgress)))
        self._view.show()

    def _abandon(self) -> None:
        self._run.abandon("The run was killed.")

    def _deliver(self) -> object:
        if (
            self._interrupts
            and self._run.state is State.STOPPED
            and not self._run.record.has_results
        ):
            raise interrupted("The run has left the line, and its cell never ran.")
        return merge_results(self._shell, self._run)


def merge_results(shell: InteractiveShell, run: RunTracker) -> object:
    """Returns the cell's last expression."""
    with on_interrupt(signal.default_int_handler):
        results = run.open()
    results.merge(shell.user_ns)
    last, results.last_expression = results.last_expression, None
    return last


def _is_shutting_down() -> bool:
    return bool(getattr(get_ipython(), "exit_now", False))


def _quietly(control: Callable[[], None]) -> None:
    # A lost scheduler ends the run by itself, with its own message.
    with contextlib.suppress(ClusterError):
        control()


def interrupted(message: str) -> KeyboardInterrupt:
    error = KeyboardInterrupt(message)
    # Our own frames would tell the user nothing.
    error._render_traceback_ = lambda: [f"KeyboardInterrupt: {message}"]  # type: ignore[attr-defined]
    return error
