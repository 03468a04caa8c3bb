"""Following a run from its cell, until its results are in the notebook."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbcluster import settings
from nbcluster.client.run import Run
from nbcluster.notebook.text import CellOutput, TextProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import ClearOutput, Ended, Notice

POLL_SECONDS = 0.02
BACKGROUND_POLL_SECONDS = 0.1


def in_kernel(shell: InteractiveShell) -> bool:
    return getattr(shell, "kernel", None) is not None


@contextlib.contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    """In a cell that awaits, ipykernel would cancel us at the first interrupt and ignore the rest."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _view(shell: InteractiveShell, run: Run, output: CellOutput, *, controls_work: bool) -> Any:
    if in_kernel(shell) and settings.get("widgets"):
        # Here, because a terminal never needs the widget libraries.
        from nbcluster.notebook.panel import Panel, frontend_is_built  # noqa: PLC0415

        if frontend_is_built():
            return Panel(run.name, run, controls_work=controls_work)
    return TextProgress(run.name, output)


class WaitingCell:
    """The first interrupt stops training and keeps the results. The second kills the run."""

    def __init__(self, shell: InteractiveShell, run: Run, *, awaits: bool) -> None:
        self._shell, self._run = shell, run
        self._output = CellOutput(run.name)
        self._view = _view(shell, run, self._output, controls_work=awaits)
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
            self._output.show(event)
            if isinstance(event, ClearOutput):
                self._view.show()
        self._view.update(events)
        return bool(events) and isinstance(events[-1], Ended)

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


class BackgroundCell:
    """Its results arrive between cells, and never overwrite a name rebound since it started."""

    def __init__(self, shell: InteractiveShell, run: Run) -> None:
        self._shell, self._run = shell, run
        self._output = CellOutput(run.name)
        view = _view(shell, run, self._output, controls_work=True)
        self._panel = None if isinstance(view, TextProgress) else view
        self._names_at_start = dict(shell.user_ns)
        self._seen = 0
        self._ended = False
        # Said in the next cell: between cells, printed text would land in whichever ran last.
        self._news: list[str] = []

    def start(self) -> None:
        self._shell.events.register("pre_run_cell", self._before_cell)
        if self._panel:
            self._panel.show()
            self._task = asyncio.ensure_future(self._follow())
        else:
            print(f"{self._run.name} runs in the background; `%cluster status` shows its progress.")

    async def _follow(self) -> None:
        while not self._ended:
            self._poll()
            await asyncio.sleep(BACKGROUND_POLL_SECONDS)

    def _before_cell(self, info: object) -> None:
        self._poll()
        while self._news:
            self._output.say(self._news.pop(0))
        if self._ended:
            self._shell.events.unregister("pre_run_cell", self._before_cell)

    def _poll(self) -> None:
        if self._ended:
            return
        events = self._run._events_from(self._seen)
        self._seen += len(events)
        self._news += [event.text for event in events if isinstance(event, Notice)]
        if self._panel:
            self._panel.update(events)
        if events and isinstance(events[-1], Ended):
            self._ended = True
            self._merge()
            if self._panel:
                self._panel.close()

    def _merge(self) -> None:
        name, namespace = self._run.name, self._shell.user_ns
        before, self._names_at_start = self._names_at_start, {}
        try:
            results = self._run._open()
        except ClusterError as error:
            self._news.append(f"{name} failed: {error}")
            return
        absent = object()
        rebound = [
            key
            for key in (*results.values, *results.deleted)
            if namespace.get(key, absent) is not before.get(key, absent)
        ]
        results.merge(namespace, skip=rebound)
        if lost := [key for key in rebound if namespace.get(key) is not results.values.get(key)]:
            self._news.append(
                f"{name} did not overwrite {', '.join(lost)}, rebound since it started. "
                "Its own values are in that run's result()."
            )
