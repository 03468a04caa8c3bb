"""A cell that waits for its work, until the results are in the notebook."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from IPython.core.getipython import get_ipython

from nbcluster.notebook import inbox
from nbcluster.notebook.follow.sweeping import Work
from nbcluster.notebook.follow.work import shows_widgets
from nbcluster.notebook.shell import interrupted, on_interrupt
from nbcluster.notebook.views.text import CellOutput
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Asked, ClearOutput, Display, Event, Output

POLL_SECONDS = 0.02
# Jupyter interrupts a kernel just before it asks it to shut down, and that must not stop a run.
SHUTDOWN_SECONDS = 0.5


class Waiting:
    """The first interrupt stops training and keeps the results. The second kills the work."""

    def __init__(self, work: Work) -> None:
        self._work, self._output = work, CellOutput(work.name)
        self._interrupts = self._answered = 0
        self._interrupted = 0.0
        self._clear_is_due = False
        # The first panel is slow to load, and the work must not be left with nobody waiting.
        with on_interrupt(self._count_interrupt):
            self._has_panel = shows_widgets(work.shell)
            self._view = work.panel() if self._has_panel else work.text(self._output)

    def block(self) -> object:
        with self._watching() as listen:
            while not self._poll(POLL_SECONDS):
                listen()
        return self._finish()

    async def wait(self) -> object:
        """While this awaits, other widgets work, and background runs deliver their results."""
        with self._watching():
            while not self._poll(0):
                try:
                    await asyncio.sleep(POLL_SECONDS)
                except asyncio.CancelledError:
                    if not _is_shutting_down():
                        self._work.kill()
                    raise
        return self._finish()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Callable[[], None]]:
        # Also while the view opens and closes, where ipykernel would cancel the cell.
        with on_interrupt(self._count_interrupt):
            self._view.show()
            try:
                with inbox.while_cell_waits() as listen:
                    yield listen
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
        events, has_ended = self._work.news(wait)
        for event in events:
            self._show(event)
        self._view.update(events)
        asked = [event for event in events if isinstance(event, Asked)]
        # An interrupt that is yet to be sent will end the prompt.
        if asked and self._answered == self._interrupts:
            self._ask(asked[-1])
        # Not by the count of interrupts: one may have come since, and its kill be unsent.
        return has_ended or self._answered > 1

    def _ask(self, asked: Asked) -> None:
        # A page takes a silent panel's kernel for gone.
        keep_alive = partial(self._view.update, []) if self._has_panel else lambda: None
        if self._clear_is_due:
            self._clear()
        try:
            if self._work.prompter:
                self._work.prompter.ask(asked, self._output, keep_alive)
        except KeyboardInterrupt:
            self._count_interrupt()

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
        self._output.show(ClearOutput(wait=self._has_panel))
        self._view.show()

    def _answer_interrupt(self) -> None:
        work = self._work
        if self._interrupts == 1:
            again = f"Interrupt again to kill the {work.noun}."
            self._output.say(
                "Leaving the line."
                if work.is_in_line()
                else f"Stopping; the results will come back. {again}"
            )
            _send(work.stop)
        else:
            _send(work.kill).join(1)
            work.abandon()

    def _finish(self) -> object:
        if self._interrupts > 1 and not self._work.has_arrived():
            raise interrupted(
                f"The {self._work.noun} was killed. The notebook's variables are as they were."
            )
        last = self._work.deliver(self._output, was_interrupted=bool(self._interrupts))
        if self._interrupts:
            raise interrupted("Training was stopped. The cell's results are in the notebook.")
        return last


def _is_shutting_down() -> bool:
    return bool(getattr(get_ipython(), "exit_now", False))


def _send(control: Callable[[], None]) -> threading.Thread:
    """In a thread, so that a scheduler that has hung cannot hold up the next interrupt."""

    # A lost scheduler ends the run by itself, with its own message.
    def send() -> None:
        with contextlib.suppress(ClusterError):
            control()

    (thread := threading.Thread(target=send, daemon=True)).start()
    return thread
