"""`%%cluster --sweep`: following a sweep until the best trial's results are in the notebook."""

import itertools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.cluster import Cluster
from nbcluster.client.run.handle import Run
from nbcluster.client.sweep import Definition, Sweep
from nbcluster.notebook.follow.background import Background
from nbcluster.notebook.follow.waiting import Waiting, interrupted, merge_results, shows_widgets
from nbcluster.notebook.views.text import REDRAW_SECONDS, CellOutput, UploadProgress
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import ClearOutput, Display, Output
from nbcluster.protocol.terminal import drop_overwritten
from nbcluster.shipping.remote_values import RemoteValue

if TYPE_CHECKING:
    from nbcluster.notebook.panel.sweep import SweepPanel

_sweeps: WeakKeyDictionary[Cluster, list[Sweep]] = WeakKeyDictionary()


def start(
    shell: InteractiveShell,
    get_cluster: Callable[[int | None], Cluster],
    source: str,
    flags: dict[str, Any],
    *,
    background: bool,
    awaits: bool,
) -> "WaitingSweep | None":
    # A wrong flag should not have to wait for workers to start.
    definition = Definition(source, flags)
    each = definition.options.most_workers
    cluster = get_cluster(None if each == 1 else each)
    progress = UploadProgress()
    try:
        sweep = Sweep(cluster, definition, shell.user_ns, _in_place=True, _on_progress=progress)
    finally:
        progress.close()
    earlier = [other for other in _sweeps.get(cluster, []) if not other._ended.is_set()]
    _sweeps[cluster] = [*earlier, sweep]
    if not isinstance(shell.user_ns.get("sweep", sweep), Sweep):
        shell.user_ns["sweep_before"] = shell.user_ns["sweep"]
        sweep._standings.say("`sweep` now names this sweep. Your own value is in `sweep_before`.")
    shell.user_ns["sweep"] = sweep
    if background:
        BackgroundSweep(shell, sweep).start()
        return None
    return WaitingSweep(shell, sweep, awaits=awaits)


def stop(cluster: Cluster, name: str | None) -> bool:
    """`%cluster stop`, if it names a sweep, or names nothing and the latest run is a trial."""
    for sweep in reversed(_sweeps.get(cluster, [])):
        is_latest = any(trial.run in cluster.runs()[-1:] for trial in sweep.trials)
        if name == sweep.name or (name is None and is_latest):
            has_ended = sweep._ended.is_set()
            sweep.stop()
            print(f"{sweep.name} {'has already ended' if has_ended else 'is stopping'}.")
            return True
    return False


class SweepText:
    """Takes the panel's place: a line while it runs, and the table at its end."""

    def __init__(self, sweep: Sweep, output: CellOutput) -> None:
        self._standings, self._output = sweep._standings, output
        self._drawn = time.monotonic()

    def show(self) -> None:
        """Nothing is drawn until there is something to wait for."""

    def update(self) -> None:
        if time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._drawn = time.monotonic()
            line = self._standings.headline()
            if self._standings.state == "queued":
                places = [q.place for t in self._standings.live() if (q := t._record.queued)]
                line += f"; place {min(places)} in line" if places else ""
            self._output.set_status(line)

    def close(self) -> None:
        print(self._standings.headline(), repr(self._standings.table()), sep="\n", flush=True)


class WaitingSweep(Waiting):
    _noun = "sweep"
    _view: "SweepPanel | SweepText"

    def __init__(self, shell: InteractiveShell, sweep: Sweep, *, awaits: bool) -> None:
        super().__init__(sweep.name, sweep.stop, sweep._kill)
        self._shell, self._sweep = shell, sweep
        panel = _panel_for(shell, sweep, controls_work=awaits)
        self._view = panel or SweepText(sweep, self._output)
        self._said = 0

    def _follow(self, wait: float) -> bool:
        ended = self._sweep._ended.wait(wait)
        for text in self._sweep._standings.notices[self._said :]:
            self._said += 1
            self._output.say(text)
        self._view.update()
        # Not by the count of interrupts: one may have come since, and its kill be unsent.
        return ended or self._answered > 1

    def _abandon(self) -> None:
        for trial in self._sweep.trials:
            trial.run._abandon("The run was killed.")
        # Long enough for the table to show it, unless the sweep's thread waits for the scheduler.
        self._sweep._ended.wait(1)

    def _deliver(self) -> object:
        try:
            run = self._sweep.best.run
        except ClusterError as error:
            if self._interrupts:
                raise interrupted("The sweep was stopped before any trial had results.") from None
            if not self._sweep._standings.is_unranked:
                raise
            self._output.say(str(error))
            return None
        _replay(run)
        last = merge_results(self._shell, run)
        self._shell.user_ns["sweep"] = self._sweep
        for text in _kept_advice(run):
            self._output.say(text)
        return last


class BackgroundSweep(Background):
    _panel: "SweepPanel | None"
    _progress_is_in = "`sweep.table()`"

    def __init__(self, shell: InteractiveShell, sweep: Sweep) -> None:
        super().__init__(shell, sweep.name)
        self._sweep = sweep
        self._panel = _panel_for(shell, sweep, controls_work=True)
        self._said = 0

    def _follow(self) -> bool:
        ended = self._sweep._ended.is_set()
        new = self._sweep._standings.notices[self._said :]
        self._said += len(new)
        self._news += new
        if self._panel:
            self._panel.update()
        elif ended:
            self._news.append(self._sweep._standings.headline())
        return ended

    def _source(self) -> Run:
        run = self._sweep.best.run
        self._news += _kept_advice(run)
        return run


def _panel_for(
    shell: InteractiveShell, sweep: Sweep, *, controls_work: bool
) -> "SweepPanel | None":
    if not shows_widgets(shell):
        return None
    # Here, because a terminal never needs the widget libraries.
    from nbcluster.notebook.panel.sweep import SweepPanel

    return SweepPanel(sweep, controls_work=controls_work)


def _replay(run: Run) -> None:
    """What the best trial would have left under the cell, had it run alone."""
    shown: list[Output | Display] = []
    clear_is_due = False
    for event in run._events_from(0):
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


def _kept_advice(run: Run) -> list[str]:
    kept = [name for name, value in run._open().values.items() if type(value) is RemoteValue]
    return [
        f"`{name}` stayed on a worker, where a later trial may have replaced it. Run the best "
        "values again without --sweep to use it, or have a large value sent back with `-o`."
        for name in kept[:1]
    ]
