"""Following a run from its cell, until its results are in the notebook."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.interactiveshell import InteractiveShell

from nbcluster import settings
from nbcluster.client.run import Run
from nbcluster.notebook.text import CellOutput, TextProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import ClearOutput, Display, Ended, Event, Output

if TYPE_CHECKING:
    from nbcluster.notebook.panel import Panel

POLL_SECONDS = 0.02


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


def panel_for(shell: InteractiveShell, run: Run, *, controls_work: bool) -> "Panel | None":
    if not shows_widgets(shell):
        return None
    from nbcluster.notebook.panel import Panel

    return Panel(run.name, run, controls_work=controls_work)


class WaitingCell:
    """The first interrupt stops training and keeps the results. The second kills the run."""

    def __init__(self, shell: InteractiveShell, run: Run, *, awaits: bool) -> None:
        self._shell, self._run = shell, run
        self._output = CellOutput(run.name)
        panel = panel_for(shell, run, controls_work=awaits)
        self._view = panel or TextProgress(run.name, self._output)
        self._clear_is_due = False
        self._seen = 0
        self._interrupts = self._answered = 0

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
                    self._run._kill()
                    raise
        return self._finish()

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

    def _poll(self, wait: float) -> bool:
        if self._answered < self._interrupts:
            self._answered = self._interrupts
            self._answer_interrupt()
        events = self._run._events_from(self._seen, wait)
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

    def _answer_interrupt(self) -> None:
        # In a thread, so that a scheduler that has hung cannot hold up the next interrupt.
        if self._interrupts == 1:
            self._output.say(
                "Stopping; the results will come back. Interrupt again to kill the run."
            )
            threading.Thread(target=_quietly, args=(self._run.stop,), daemon=True).start()
        else:
            killing = threading.Thread(target=_quietly, args=(self._run._kill,), daemon=True)
            killing.start()
            killing.join(1)
            self._run._abandon("The run was killed.")

    def _finish(self) -> object:
        if self._interrupts > 1:
            raise _interrupted("The run was killed. The notebook's variables are as they were.")
        with on_interrupt(signal.default_int_handler):
            results = self._run._open()
        results.merge(self._shell.user_ns)
        if self._interrupts:
            raise _interrupted("Training was stopped. The cell's results are in the notebook.")
        last, results.last_expression = results.last_expression, None
        return last


def _quietly(command: Any) -> None:
    # A lost scheduler ends the run by itself, with its own message.
    with contextlib.suppress(ClusterError):
        command()


def _interrupted(message: str) -> KeyboardInterrupt:
    error = KeyboardInterrupt(message)
    # Our own frames would tell the user nothing.
    error._render_traceback_ = lambda: [f"KeyboardInterrupt: {message}"]  # type: ignore[attr-defined]
    return error
