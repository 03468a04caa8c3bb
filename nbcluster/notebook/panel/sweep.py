"""A sweep's panel: its trials' curves laid over each other, and a row for each trial."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from nbcluster.client.run.handle import run_handle
from nbcluster.client.run.record import Series
from nbcluster.client.sweep.standings import Standings
from nbcluster.client.sweep.trial import TrialState, shown
from nbcluster.notebook.panel import curves, saved
from nbcluster.notebook.panel.comparison import MOST_RUNS, overlay
from nbcluster.notebook.panel.live import LivePanel
from nbcluster.notebook.panel.status import failure_line
from nbcluster.protocol.errors import RemoteError
from nbcluster.protocol.events import Event

STATUS_SECONDS = 0.25
STATUS_BYTES_PER_SECOND = 100_000
# With those that the user has ticked.
MOST_DRAWN = 3 * MOST_RUNS


class SweepPanel(LivePanel):
    kind = "sweep"

    def __init__(self, standings: Standings, rejoin: str = "") -> None:
        self._standings = standings
        # By trial number: what the user has ticked or unticked, and the colours of those drawn.
        self._ticks: dict[int, bool] = {}
        self._colors: dict[int, int] = {}
        self._status_due = 0.0
        self._drawn: object = None
        with standings.lock:
            super().__init__(standings.name, standings.lock, rejoin)

    def update(self, events: Sequence[Event] = ()) -> None:
        with self._lock:
            now = time.monotonic()
            if now >= self._status_due or self._standings.ended.is_set():
                self._send_status()
            if now >= self._curves_due:
                drawn = [(n, self._standings.trials[n - 1].seen) for n in self._colors]
                if drawn != self._drawn:
                    self._drawn = drawn
                    self._send_curves()

    def _send_status(self) -> None:
        super()._send_status()
        seconds = len(msgspec.json.encode(self.status)) / STATUS_BYTES_PER_SECOND
        self._status_due = time.monotonic() + max(STATUS_SECONDS, seconds)

    def _status(self) -> dict[str, Any]:
        standings = self._standings
        self._choose_lines()
        places = {trial: place for place, trial in enumerate(standings.ranked())}
        best = standings.leader()
        return {
            "name": standings.name,
            "state": standings.state,
            "tally": standings.tally(),
            "done": sum(trial.record.state.ended for trial in standings.trials) / standings.total,
            "names": standings.names,
            "metric": standings.metric.name,
            "maximize": standings.metric.maximize,
            "best": best.number if best else None,
            "trials": [self._row(trial, places[trial]) for trial in standings.trials],
            "halted": standings.halted,
        }

    def _row(self, trial: TrialState, place: int) -> dict[str, Any]:
        record, state = trial.record, trial.state
        queued = record.queued if state == "queued" else None
        trouble = failure_line(record) or " ".join(record.recovery)
        return {
            "number": trial.number,
            "state": "detached" if record.is_detached else state,
            "note": f"place {queued.place} in line" if queued else trouble,
            "params": [_cell(value) for value in trial.params.values()],
            "value": "" if trial.value is None else f"{trial.value:.4g}",
            "place": place,
            "epochs": record.progress.completed_epochs,
            "color": self._colors.get(trial.number),
            "can_stop": not (trial.stop_wanted or record.state.ended),
            "events": trial.seen,
        }

    def _choose_lines(self) -> None:
        """As many as the palette tells apart: the best so far, those in progress, the next best."""
        standings = self._standings
        leader = standings.leader()
        ranked = [trial for trial in standings.ranked() if trial.tracker]
        ranked.sort(key=lambda trial: (trial is not leader, not trial.is_live))
        numbers = {t.number for t in ranked[:MOST_RUNS] if self._ticks.get(t.number, True)}
        ticked = [number for number, is_on in self._ticks.items() if is_on]
        numbers.update(ticked[-(MOST_DRAWN - MOST_RUNS) :])
        self._colors = {n: color for n, color in self._colors.items() if n in numbers}
        for number in sorted(numbers - self._colors.keys()):
            taken = list(self._colors.values())
            usual = (number - 1) % MOST_RUNS
            self._colors[number] = min(range(MOST_RUNS), key=lambda c: (taken.count(c), c != usual))

    def _charts(self) -> tuple[list[curves.Chart], Mapping[str, Series]]:
        trials = {f"#{n}": self._standings.trials[n - 1] for n in sorted(self._colors)}
        charts, series = overlay(
            {label: trial.record for label, trial in trials.items()},
            {label: self._colors[trial.number] for label, trial in trials.items()},
        )
        deciding = {id(trial.curve(self._standings.metric)) for trial in trials.values()}
        charts.sort(
            key=lambda chart: not any(id(series[k]) in deciding for k in chart.keys.values())
        )
        return charts, series

    def _final_output(self) -> tuple[dict[str, str], dict[str, Any]]:
        table = self._standings.table()
        summary = f"{self._standings.headline()}\n{table!r}"
        return saved.static_output(
            self.channel.id, summary, *self._charts(), more_html=table._repr_html_()
        )

    def _answer(self, message: dict[str, Any]) -> None:
        trials = {trial.number: trial for trial in list(self._standings.trials)}
        match message:
            case {"type": "logs", "rank": int(number)} if number in trials:
                self._send_logs(number, lambda: _output_of(trials[number]))
                return
            case {"type": "control", "action": "stop"}:
                self._standings.halt()
            case {"type": "stop", "trial": int(number)} if number in trials:
                trials[number].stop_wanted = True
            case {"type": "draw", "trial": int(number), "on": bool(is_on)} if number in trials:
                with self._lock:
                    self._ticks.pop(number, None)
                    self._ticks[number] = is_on
                    self._choose_lines()
                    self._send_curves()
        with self._lock:
            self._send_status()


def _cell(value: object) -> tuple[str, float | None]:
    """Its text, and the number to sort it by, if it is one."""
    if isinstance(value, int | float) and abs(value) < 1e300:
        return shown(value), float(value)
    return shown(value), None


def _output_of(trial: TrialState) -> str:
    printed = run_handle(trial.run).logs() if trial.tracker else ""
    return printed + (str(RemoteError(trial.failure)) if trial.failure else "")
