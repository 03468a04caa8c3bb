"""A run, as the cell that waits for it or the background sees it. `SweepWork` is its twin."""

import shlex
from collections.abc import Collection, Sequence
from typing import Protocol

from IPython.core.interactiveshell import InteractiveShell

from nbcluster import settings
from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.notebook.follow.prompts import Prompter
from nbcluster.notebook.forks.choice import Choice
from nbcluster.notebook.panel.channel import frontend_is_built
from nbcluster.notebook.panel.rejoin import rejoin_cell
from nbcluster.notebook.shell import in_kernel, interrupted, interruptible
from nbcluster.notebook.views.text import CellOutput, TextProgress
from nbcluster.protocol.events import Ended, Event, State


class View(Protocol):
    def show(self) -> None: ...
    def update(self, events: Sequence[Event], /) -> None: ...
    def close(self) -> None: ...


class RunWork:
    noun, progress_is_in = "run", "`%cluster status`"

    def __init__(self, shell: InteractiveShell, session: Session, run: RunTracker) -> None:
        self.shell, self.name = shell, run.name
        # Whose results the cell ends with: its own run's, or those of a fork that the user picks.
        self._choice, self._source = Choice(shell, run, session.runs), run
        self._has_ended = False
        self._run, self._seen, self._rejoin = run, 0, rejoin_cell(session, run)
        self.prompter = Prompter(shell, session.connection, run)

    def panel(self) -> View:
        from nbcluster.notebook.panel.panel import Panel

        return Panel(self.name, run_handle(self._run), self._rejoin, self._run.album, self._choice)

    def text(self, output: CellOutput) -> View:
        return TextProgress(self.name, output)

    def stop(self) -> None:
        for run in self._awaited():
            run.stop()

    def kill(self) -> None:
        for run in self._awaited():
            run.kill()

    def abandon(self) -> None:
        """End it here, whether or not the scheduler answers."""
        for run in self._awaited():
            run.abandon("The run was killed.")

    def _awaited(self) -> list[RunTracker]:
        """The pick first, or it would take the workers that its parent leaves."""
        return list(dict.fromkeys([self._choice.awaited(), self._run]))

    def is_in_line(self) -> bool:
        return self._run.state is State.QUEUED

    def is_detached(self) -> bool:
        return self._run.record.is_detached

    def has_arrived(self) -> bool:
        """Whether a kill came too late. The files are then here, and the names must follow."""
        return self._source.record.has_results

    def news(self, wait: float) -> tuple[list[Event], bool]:
        """The events since the last call, and whether it has ended."""
        events = self._run.events_from(self._seen, wait)
        self._seen += len(events)
        self._has_ended |= bool(events) and isinstance(events[-1], Ended)
        source = self._choice.awaited()
        if source is self._run:
            has_ended = self._has_ended
        else:
            has_ended = source.state.ended and source.record.has_results
        if has_ended:
            self._source = source
            self._choice.end_cell(source)
        return events, has_ended

    def source(self, notices: list[str], *, has_panel: bool) -> RunTracker:
        """In the background: the run whose results come to the notebook."""
        return self._source

    def merge(self, run: RunTracker, skip: Collection[str]) -> None:
        self._choice.holding.merge(run, skip)

    def deliver(self, output: CellOutput, *, was_interrupted: bool) -> object:
        """In its own cell: put the results in the notebook, and return the cell's value."""
        run = self._source
        if was_interrupted and run.state is State.STOPPED and not run.record.has_results:
            raise interrupted("The run has left the line, and its cell never ran.")
        last = _open(run)
        self.merge(run, ())
        if run is not self._run:
            goes_on = "" if self._run.state.ended else f" {self.name} goes on."
            output.say(
                f"The notebook has the results of {run.name}, and `%cluster logs "
                f"{shlex.quote(run.name)}` what that printed.{goes_on}"
            )
        return last


def shows_widgets(shell: InteractiveShell) -> bool:
    return in_kernel(shell) and bool(settings.get("widgets")) and frontend_is_built()


def merge_results(shell: InteractiveShell, run: RunTracker) -> object:
    """Returns the cell's last expression."""
    last = _open(run)
    run.open().merge(shell.user_ns)
    return last


def _open(run: RunTracker) -> object:
    """Open its results, and take the cell's last expression out of them."""
    with interruptible(f"The results of {run.name} were not opened. `%cluster attach` does that."):
        results = run.open()
    last, results.last_expression = results.last_expression, None
    return last
