"""A run as its events so far describe it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from nbcluster.protocol import events
from nbcluster.protocol.events import Applied, Event, Progress, RankStatus, State
from nbcluster.protocol.spec import Outcome


@dataclass
class Series:
    """One scalar's points, in the order written."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


class Detached(events.Ended, frozen=True):
    """This kernel has lost sight of a run that may go on. It is never sent or stored."""


class Recalled(events.Ended, frozen=True):
    """The end of what a stored run's folder has, whatever the run is doing. Likewise."""

    shown_state: str


@dataclass
class RunRecord:
    """A fold over events. Each view keeps its own, so none needs a lock."""

    name: str
    state: State = State.QUEUED
    progress: Progress = field(default_factory=Progress)
    ranks: dict[int, RankStatus] = field(default_factory=dict)
    series: dict[str, Series] = field(default_factory=dict)
    marks: list[Applied] = field(default_factory=list)
    outcome: Outcome | None = None
    queued: events.Queued | None = None
    is_detached: bool = False
    stored_state: str | None = None
    # The prompt at which it waits.
    asked: events.Asked | None = None
    # While it recovers: why, and what it waits for.
    recovery: list[str] = field(default_factory=list)

    @property
    def shown_state(self) -> str:
        """To this kernel a detached run has failed, which says nothing of the run itself."""
        return self.stored_state or ("detached" if self.is_detached else self.state)

    @property
    def has_results(self) -> bool:
        return bool(self.outcome and self.outcome.values and not self.outcome.failure)

    def points(self) -> dict[str, list[tuple[int, float]]]:
        return {key: list(zip(s.steps, s.values, strict=True)) for key, s in self.series.items()}

    def apply(self, event: Event) -> None:
        match event:
            case events.StateChanged(state):
                self.state, self.recovery = state, []
            case events.Notice(text) if self.state is State.RECOVERING:
                self.recovery.append(text)
            case events.Queued():
                self.queued = event
            case events.Asked():
                self.asked = event
            case events.Answered():
                self.asked = None
            case events.Formed(ranks):
                self.ranks = {rank: seen for rank, seen in self.ranks.items() if rank < ranks}
            case events.Progress():
                self.progress = event
            case events.RankStatus():
                self.ranks[event.rank] = event
            case events.Applied():
                self.marks.append(event)
            case events.Scalars(points):
                for key, added in points.items():
                    series = self.series.setdefault(key, Series())
                    series.steps.extend(step for step, _, _ in added)
                    series.values.extend(value for _, value, _ in added)
            case events.Ended(state, outcome):
                self.outcome, self.recovery, self.asked = outcome, [], None
                self.is_detached = isinstance(event, Detached)
                self.stored_state = event.shown_state if isinstance(event, Recalled) else None
                self.state = state


def printed_by(rank: int, found: Iterable[Event]) -> str:
    return "".join(_text_of(event, rank) for event in found)


def _text_of(event: Event, rank: int) -> str:
    if isinstance(event, events.Output) and event.rank == rank:
        return event.text
    if isinstance(event, events.Display) and rank == 0:
        return str(event.data.get("text/plain", "")).removesuffix("\n") + "\n"
    return ""
