"""A run as its events so far describe it."""

from array import array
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
    # The prompt at which it waits.
    asked: events.Asked | None = None
    # While it recovers: why, and what it waits for.
    recovery: list[str] = field(default_factory=list)

    @property
    def shown_state(self) -> str:
        """To this kernel a detached run has failed, which says nothing of the run itself."""
        return "detached" if self.is_detached else self.state

    @property
    def has_results(self) -> bool:
        return bool(self.outcome and self.outcome.values and not self.outcome.failure)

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
                self.state = state
