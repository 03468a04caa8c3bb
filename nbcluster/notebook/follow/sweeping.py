"""`%%cluster --sweep`: following a sweep until the best trial's results are in the notebook."""

import itertools
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from weakref import WeakKeyDictionary

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.driver import Driver, kill
from nbcluster.client.sweep.handle import Sweep
from nbcluster.client.sweep.standings import Standings
from nbcluster.notebook.follow.work import RunWork, View, merge_results
from nbcluster.notebook.panel.rejoin import rejoin_cell
from nbcluster.notebook.shell import interrupted
from nbcluster.notebook.views.text import REDRAW_SECONDS, CellOutput, UploadProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import ClearOutput, Display, Event, Notice, Output
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.shipping.remote_values import RemoteValue

_sweeps: WeakKeyDictionary[Session, list[Standings]] = WeakKeyDictionary()


def stop(session: Session, name: str | None) -> bool:
    """`%cluster stop`, if it names a sweep, or names nothing and the latest run is a trial."""
    for sweep in reversed(_sweeps.get(session, [])):
        is_latest = any(trial.run in session.runs[-1:] for trial in sweep.begun())
        if name == sweep.name or (name is None and is_latest):
            has_ended = sweep.ended.is_set()
            sweep.halt()
            print(f"{sweep.name} {'has already ended' if has_ended else 'is stopping'}.")
            return True
    return False


class SweepText:
    """Takes the panel's place: a line while it runs, and the table at its end."""

    def __init__(self, standings: Standings, output: CellOutput) -> None:
        self._standings, self._output = standings, output
        self._drawn = time.monotonic()

    def show(self) -> None:
        """Nothing is drawn until there is something to wait for."""

    def update(self, events: Sequence[Event]) -> None:
        if time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._drawn = time.monotonic()
            line = self._standings.headline()
            if self._standings.state == "queued":
                places = [q.place for t in self._standings.live() if (q := t.record.queued)]
                line += f"; place {min(places)} in line" if places else ""
            self._output.set_status(line)

    def close(self) -> None:
        print(self._standings.headline(), repr(self._standings.table()), sep="\n", flush=True)


class SweepWork:
    noun, progress_is_in = "sweep", "`sweep.table()`"
    # Trials run side by side, and have no prompt.
    prompter = None

    def __init__(self, shell: InteractiveShell, session: Session, definition: Definition) -> None:
        namespace = shell.user_ns
        with closing(UploadProgress()) as bar:
            sweep = Driver(session, definition, namespace, in_place=True).start(bar)
        self._standings, self._said, self._rejoin = sweep, 0, rejoin_cell(session)
        self.shell, self.name = shell, sweep.name
        self.stop, self.kill = sweep.halt, lambda: kill(sweep)
        earlier = [other for other in _sweeps.get(session, []) if not other.ended.is_set()]
        _sweeps[session] = [*earlier, sweep]
        if "sweep" in namespace and not isinstance(namespace["sweep"], Sweep):
            namespace["sweep_before"] = namespace["sweep"]
            sweep.say("`sweep` now names this sweep. Your own value is in `sweep_before`.")
        namespace["sweep"] = self._handle = Sweep(sweep)

    def panel(self) -> View:
        from nbcluster.notebook.panel.sweep import SweepPanel

        return SweepPanel(self._standings, self._rejoin)

    def text(self, output: CellOutput) -> View:
        return SweepText(self._standings, output)

    def abandon(self) -> None:
        self._standings.permit.withdraw()
        for trial in self._standings.begun():
            trial.run.abandon("The run was killed.")
        # Long enough for the table to show it, unless the sweep's thread waits for the scheduler.
        self._standings.ended.wait(1)

    def is_in_line(self) -> bool:
        return all(trial.state == "queued" for trial in self._standings.begun())

    def is_detached(self) -> bool:
        return any(trial.record.is_detached for trial in self._standings.begun())

    def has_arrived(self) -> bool:
        return not self._standings.killed

    def news(self, wait: float) -> tuple[list[Event], bool]:
        has_ended = self._standings.ended.wait(wait)
        new = self._standings.notices[self._said :]
        self._said += len(new)
        return [Notice(text) for text in new], has_ended

    def source(self, notices: list[str], *, has_panel: bool) -> RunTracker:
        notices += [] if has_panel else [self._standings.headline()]
        notices += _remote_value_advice(run := self._standings.wait_for_best().run)
        return run

    def merge(self, run: RunTracker, skip: Collection[str]) -> None:
        run.open().merge(self.shell.user_ns, skip)

    def deliver(self, output: CellOutput, *, was_interrupted: bool) -> object:
        try:
            run = self._standings.wait_for_best().run
        except ClusterError as error:
            if was_interrupted:
                raise interrupted("The sweep was stopped before any trial had results.") from None
            if not self._standings.is_unranked:
                raise
            output.say(str(error))
            return None
        _replay(run)
        last = merge_results(self.shell, run)
        self.shell.user_ns["sweep"] = self._handle
        for text in _remote_value_advice(run):
            output.say(text)
        return last


Work = RunWork | SweepWork


def _replay(run: RunTracker) -> None:
    """What the best trial would have left under the cell, had it run alone."""
    shown: list[Output | Display] = []
    clear_is_due = False
    for event in run.events_from(0):
        if isinstance(event, ClearOutput):
            shown, clear_is_due = shown if event.wait else [], event.wait
        elif isinstance(event, Display) or (isinstance(event, Output) and event.rank == 0):
            shown, clear_is_due = [] if clear_is_due else shown, False
            shown.append(event)
    output = CellOutput(run.name)
    for stream, group in itertools.groupby(shown, lambda event: getattr(event, "stream", None)):
        if stream:
            # Joined, since a progress bar's every drawing would use up the budget for output.
            text = "".join(event.text for event in group if isinstance(event, Output))
            output.show(Output(0, stream, drop_overwritten(text)))
        else:
            for event in group:
                output.show(event)
    output.close()


def _remote_value_advice(run: RunTracker) -> list[str]:
    remote = [name for name, value in run.open().values.items() if type(value) is RemoteValue]
    return [
        f"`{name}` stayed on a worker, where a later trial may have replaced it. Run the best "
        "values again without --sweep to use it, or have a large value sent back with `-o`."
        for name in remote[:1]
    ]
