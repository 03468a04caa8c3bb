"""`%%cluster --sweep`: following a sweep until the best trial's results are in the notebook."""

import itertools
import time
from contextlib import closing
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.client.sweep.definition import Definition
from nbcluster.client.sweep.handle import Sweep, sweep_handle
from nbcluster.client.sweep.standings import Standings
from nbcluster.client.sweep.tracker import SweepTracker
from nbcluster.notebook.follow.background import Background
from nbcluster.notebook.follow.waiting import Waiting, interrupted, merge_results, shows_widgets
from nbcluster.notebook.views.text import REDRAW_SECONDS, CellOutput, UploadProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import ClearOutput, Display, Output
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.shipping.remote_values import RemoteValue

if TYPE_CHECKING:
    from nbcluster.notebook.panel.sweep import SweepPanel

_sweeps: WeakKeyDictionary[Session, list[SweepTracker]] = WeakKeyDictionary()


def start(shell: InteractiveShell, session: Session, definition: Definition) -> SweepTracker:
    namespace = shell.user_ns
    with closing(UploadProgress()) as bar:
        sweep = SweepTracker(session, definition, namespace, in_place=True, on_progress=bar)
    earlier = [other for other in _sweeps.get(session, []) if not other.standings.ended.is_set()]
    _sweeps[session] = [*earlier, sweep]
    if "sweep" in namespace and not isinstance(namespace["sweep"], Sweep):
        namespace["sweep_before"] = namespace["sweep"]
        sweep.standings.say("`sweep` now names this sweep. Your own value is in `sweep_before`.")
    namespace["sweep"] = sweep_handle(sweep)
    return sweep


def stop(session: Session, name: str | None) -> bool:
    """`%cluster stop`, if it names a sweep, or names nothing and the latest run is a trial."""
    for sweep in (each.standings for each in reversed(_sweeps.get(session, []))):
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

    def update(self) -> None:
        if time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._drawn = time.monotonic()
            line = self._standings.headline()
            if self._standings.state == "queued":
                places = [q.place for t in self._standings.live() if (q := t.record.queued)]
                line += f"; place {min(places)} in line" if places else ""
            self._output.set_status(line)

    def close(self) -> None:
        print(self._standings.headline(), repr(self._standings.table()), sep="\n", flush=True)


class WaitingSweep(Waiting):
    _noun = "sweep"
    _view: "SweepPanel | SweepText"

    def __init__(self, shell: InteractiveShell, sweep: SweepTracker, *, awaits: bool) -> None:
        super().__init__(sweep.standings.name, sweep.standings.halt, sweep.kill)
        self._shell, self._sweep = shell, sweep
        panel = _panel_for(shell, sweep.standings, controls_work=awaits)
        self._view = panel or SweepText(sweep.standings, self._output)
        self._said = 0

    def _follow(self, wait: float) -> bool:
        ended = self._sweep.standings.ended.wait(wait)
        for text in self._sweep.standings.notices[self._said :]:
            self._said += 1
            self._output.say(text)
        self._view.update()
        # Not by the count of interrupts: one may have come since, and its kill be unsent.
        return ended or self._answered > 1

    def _abandon(self) -> None:
        for trial in self._sweep.standings.begun():
            trial.run.abandon("The run was killed.")
        # Long enough for the table to show it, unless the sweep's thread waits for the scheduler.
        self._sweep.standings.ended.wait(1)

    def _deliver(self) -> object:
        try:
            run = self._sweep.best().run
        except ClusterError as error:
            if self._interrupts:
                raise interrupted("The sweep was stopped before any trial had results.") from None
            if not self._sweep.standings.is_unranked:
                raise
            self._output.say(str(error))
            return None
        _replay(run)
        last = merge_results(self._shell, run)
        self._shell.user_ns["sweep"] = sweep_handle(self._sweep)
        for text in _remote_value_advice(run):
            self._output.say(text)
        return last


class BackgroundSweep(Background):
    _panel: "SweepPanel | None"
    _progress_is_in = "`sweep.table()`"

    def __init__(self, shell: InteractiveShell, sweep: SweepTracker) -> None:
        super().__init__(shell, sweep.standings.name)
        self._sweep = sweep
        self._panel = _panel_for(shell, sweep.standings, controls_work=True)
        self._said = 0

    def _follow(self) -> bool:
        ended = self._sweep.standings.ended.is_set()
        new = self._sweep.standings.notices[self._said :]
        self._said += len(new)
        self._notices += new
        if self._panel:
            self._panel.update()
        elif ended:
            self._notices.append(self._sweep.standings.headline())
        return ended

    def _source(self) -> RunTracker:
        run = self._sweep.best().run
        self._notices += _remote_value_advice(run)
        return run


def _panel_for(
    shell: InteractiveShell, standings: Standings, *, controls_work: bool
) -> "SweepPanel | None":
    if not shows_widgets(shell):
        return None
    # Here, because a terminal never needs the widget libraries.
    from nbcluster.notebook.panel.sweep import SweepPanel

    return SweepPanel(standings, controls_work=controls_work)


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
