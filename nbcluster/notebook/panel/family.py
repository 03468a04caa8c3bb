"""A run's parents and forks in its panel: their curves, their rows, and the clicks on them."""

from collections.abc import Mapping
from typing import Any

import msgspec

from nbcluster.client.run.record import Series
from nbcluster.client.run.tracker import RunTracker
from nbcluster.notebook.forks.choice import Choice
from nbcluster.notebook.panel import clicks, curves, status
from nbcluster.notebook.panel.branch import Branch
from nbcluster.notebook.shell import in_thread
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Scalars, State

# The palette has this many colours beyond the first run's two. Older forks have only a row.
MOST_DRAWN = 6
MOST_NAMES = 8
_MOST_SETTINGS = 3


class Family:
    """It is used under its panel's lock."""

    def __init__(self, choice: Choice, own: Branch) -> None:
        self._choice, self._own = choice, choice.run
        # In the order in which they were first seen, so that colours stay.
        self._branches = {
            run: own if run is choice.run else Branch(run.name, run.forked_at)
            for run in choice.family()
        }
        # The last fork that the page asked for: the request's id, whether it is done, and why not.
        self._attempt: dict[str, Any] | None = None
        self._refusals: dict[RunTracker, str] = {}

    @property
    def is_alone(self) -> bool:
        return len(self._branches) == 1 and not self._own.forks and not self._attempt

    @property
    def is_active(self) -> bool:
        """Whether there is more to come, also after the cell has ended."""
        if self.is_alone:
            return False
        is_forking = bool(self._attempt and not self._attempt["is_done"])
        is_live = any(not branch.record.state.ended for branch in self._branches.values())
        return is_forking or is_live or self._choice.pending is not None

    def catch_up(self) -> bool:
        """Take in the others' events. Returns whether the curves have changed."""
        has_points = False
        for run in self._choice.family():
            if run not in self._branches:
                self._branches[run] = Branch(run.name, run.forked_at)
            branch = self._branches[run]
            for event in () if run is self._own else run.events_from(branch.seen):
                branch.apply(event)
                has_points |= isinstance(event, Scalars)
        return has_points

    def charts(self) -> tuple[list[curves.Chart], Mapping[str, Series]]:
        """The first run's lines whole, and of each fork only the part that is its own."""
        if len(self._branches) == 1:
            own = self._branches[self._own].record.series
            return curves.group(own), own
        colors, labels, series = self._colors(), self._labels(), {}
        charts = curves.group({key for run in colors for key in self._branches[run].record.series})
        for chart in charts:
            splits, chart.keys = chart.keys, {}
            for run, color in colors.items():
                branch, parent = self._branches[run], self._parent_of(run)
                for place, (split, key) in enumerate(splits.items()):
                    if key not in branch.record.series:
                        continue
                    line = f"{labels[run]} {split}".rstrip()
                    chart.keys[line], chart.runs[line] = f"{_key(run)}/{key}", _key(run)
                    chart.colors[line] = color if parent else place
                    chart.dashed |= {line} if parent and place else set()
                    series[chart.keys[line]] = (
                        branch.own_part(key, chart.axis, parent)
                        if parent
                        else branch.record.series[key]
                    )
        return charts, series

    def describe(self) -> dict[str, Any]:
        choice, colors, labels = self._choice, self._colors(), self._labels()
        members = [run for run in choice.family() if run in self._branches]
        holders = [run for run in members if len(members) > 1 and choice.holding.names_of(run)]
        picked = choice.pending or (choice.delivered if choice.delivered in holders else None)
        last, spared = choice.delivered, choice.spared
        described = {
            "own": _key(self._own),
            "runs": [self._row(run, labels[run], colors.get(run)) for run in members],
            "picked": next((_key(run) for run in (picked, *holders) if run), None),
            "holding": self.holding() if len(members) > 1 else "",
            "spared": {"run": _key(last), "names": _listed(spared)} if last and spared else None,
            "problem": choice.problem,
            "attempt": self._attempt,
        }
        # The round trip turns NaN into null; Jupyter's own encoder would refuse it.
        return msgspec.json.decode(msgspec.json.encode(described), type=dict[str, Any])

    def holding(self) -> str:
        """Whose results the notebook has, and whose are to come."""
        choice, labels = self._choice, self._labels()
        held = [
            f"{_listed(names)} from {label}"
            for run, label in labels.items()
            if (names := choice.holding.names_of(run))
        ]
        now = f"The notebook has {'; and '.join(held) or 'no results of these runs'}."
        if (pending := choice.pending) is None or pending not in labels:
            return now
        if choice.cell_waits:
            return f"{now if held else ''} The cell will end with the results of {labels[pending]}."
        when = "as soon as no cell is computing" if pending.state.ended else "when it ends"
        return f"{now} The results of {labels[pending]} come {when}."

    def saved_lines(self) -> list[str]:
        """What stays true with no kernel."""
        if len(self._branches) == 1:
            return []
        lines = []
        for run, label in self._labels().items():
            record = self._branches[run].record
            state = record.shown_state if record.state.ended else "was in progress"
            held = _listed(self._choice.holding.names_of(run))
            facts = state, self._origin(run), held and f"gave the notebook {held}"
            lines.append(f"{label}: {' · '.join(filter(None, facts))}")
        return lines

    def answer(self, message: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the reply, if there is one."""
        run = next((each for each in self._branches if _key(each) == message.get("run")), None)
        match message:
            case _ if run is None:
                pass
            case {"type": "in_force", "epoch": str(epoch)}:
                return message | self._in_force(run, epoch)
            case {"type": "fork", "id": str(attempt)}:
                self._fork(run, attempt, message)
            case {"type": "pick", "overwrite": bool(overwrite)}:
                self._choice.pick(run, overwrite=overwrite)
            case {"type": "stop_run"}:
                in_thread(lambda: self._stop(run))
        return None

    def _in_force(self, run: RunTracker, typed: str) -> dict[str, Any]:
        """What a fork would have if it changed nothing."""
        branch = self._branches[run]
        try:
            count = branch.count_at(clicks.epoch(typed))
        except ClusterError:
            return {"epochs": "", "learning_rate": ""}
        source = branch
        while count <= source.forked_at and (parent := self._parent_run(run)):
            run, source = parent, self._branches[parent]
        rate, epochs = source.rate_in(count), branch.record.progress.epochs
        return {"epochs": str(epochs or ""), "learning_rate": "" if rate is None else f"{rate:.4g}"}

    def _fork(self, run: RunTracker, attempt: str, typed: dict[str, Any]) -> None:
        def fork() -> None:
            error = ""
            try:
                run.fork(count, **changes)
            except Exception as raised:
                # No cell is there to show it.
                error = str(raised) or repr(raised)
                if count != shown:
                    error += f" (The run counts the chart's epoch {shown} as its epoch {count}.)"
            self._attempt = {"id": attempt, "is_done": True, "error": error}

        try:
            shown, changes = clicks.fork_fields(typed)
            count = self._branches[run].count_at(shown)
        except ClusterError as error:
            self._attempt = {"id": attempt, "is_done": True, "error": str(error)}
            return
        self._attempt = {"id": attempt, "is_done": False, "error": ""}
        # It sends a checkpoint, and the page's other clicks must not wait for that.
        in_thread(fork)

    def _stop(self, run: RunTracker) -> None:
        try:
            run.stop()
        except ClusterError as error:
            self._refusals[run] = str(error)

    def _row(self, run: RunTracker, label: str, color: int | None) -> dict[str, Any]:
        branch, is_own = self._branches[run], run is self._own
        record = branch.record
        # The panel's header and its cell speak for its own run.
        trouble = status.failure_line(record) or branch.refusal or self._refusals.get(run, "")
        notice = branch.notice if run.parent else ""
        return {
            "id": _key(run),
            "name": label,
            "state": record.shown_state,
            "progress": record.progress if record.progress.epochs else None,
            "queued": record.queued if record.state is State.QUEUED else None,
            "last_epoch": branch.shown_at(record.progress.completed_epochs),
            "origin": self._origin(run),
            "depth": self._depth(run),
            "color": color,
            "trouble": "" if is_own else trouble,
            "notice": "" if is_own else status.prompt_line(record) or notice,
            "can_pick": record.has_results or not record.state.ended,
            "is_held": bool(self._choice.holding.names_of(run)),
        }

    def _origin(self, run: RunTracker) -> str:
        if run.parent is None:
            return ""
        branch = self._branches[run]
        epoch = (self._parent_of(run) or branch).shown_at(run.forked_at)
        labels = [m.label for m in branch.record.marks if m.change and m.epoch >= epoch]
        return ", ".join([f"from {run.parent} after epoch {epoch}", *labels[-_MOST_SETTINGS:]])

    def _parent_run(self, run: RunTracker) -> RunTracker | None:
        return next((each for each in self._branches if run in each.forks), None)

    def _parent_of(self, run: RunTracker) -> Branch | None:
        return self._branches[parent] if (parent := self._parent_run(run)) else None

    def _depth(self, run: RunTracker) -> int:
        return 1 + self._depth(parent) if (parent := self._parent_run(run)) else 0

    def _colors(self) -> dict[RunTracker, int]:
        """Of those that are drawn."""
        first, *forks = self._branches
        drawn = {*forks[-MOST_DRAWN:], self._own}
        return {first: 0} | {r: 2 + at % MOST_DRAWN for at, r in enumerate(forks) if r in drawn}

    def _labels(self) -> dict[RunTracker, str]:
        """The runs' names, numbered where a name was used again."""
        labels: dict[RunTracker, str] = {}
        for run in self._branches:
            earlier = sum(other.name == run.name for other in labels)
            labels[run] = f"{run.name} ({earlier + 1})" if earlier else run.name
        return labels


def _listed(names: list[str]) -> str:
    more = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _key(run: RunTracker) -> str:
    """For the page. A run's own id changes when a restarted scheduler is given it."""
    return f"{id(run):x}"
