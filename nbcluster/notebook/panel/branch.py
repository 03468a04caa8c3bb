"""One run as a panel sees it: its epochs, its learning rates, and where it leaves its parent."""

from bisect import bisect_left, bisect_right

from nbcluster.client.run.record import RunRecord, Series
from nbcluster.notebook.panel.curves import Axis
from nbcluster.protocol import events
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Event, Progress

_EPOCH_KEYS = ("train/epoch_", "validation/epoch_")


class Branch:
    """A run counts its completed epochs. The charts show more after an `initial_epoch`."""

    def __init__(self, name: str, forked_at: int = 0) -> None:
        self.record, self.forked_at = RunRecord(name), forked_at
        # How many events it has taken in.
        self.seen = 0
        self.notice = self.refusal = ""
        # By how far the charts are ahead of the count: the last count at which that was seen.
        self._leads: dict[int, int] = {}
        # For each count of completed epochs that was seen: the last learning rate.
        self._rates: dict[int, float | None] = {}
        # Of each series: the fewest and the most points that it can share with its parent.
        self._inherited: dict[str, int] | None = None
        self._reached: dict[str, int] | None = None
        self._has_branched = False

    def apply(self, event: Event) -> None:
        self.seen += 1
        self.record.apply(event)
        match event:
            case events.Formed() if self._inherited is None:
                self._inherited = self._lengths()
            case events.Notice(text):
                self.notice = text
            case events.Refused(reason):
                self.refusal = reason
            case Progress(epochs=int()):
                self._note(event)
            # One with no total is of no loop, and only counts what a checkpoint holds.
            case Progress(done) if done == self.forked_at and self._inherited is None:
                self._reached = self._lengths()

    def count_at(self, shown: int) -> int:
        """The epochs completed at the end of the one that the charts call `shown`."""
        leads = self._leads or {0: 0}
        lead = next((lead for lead, last in leads.items() if shown <= last + lead), max(leads))
        if not lead:
            return shown
        # Epochs of a loop with no logs are missing from the charts too, but they count.
        logged = self._logged_epochs()
        missing = shown - bisect_right(logged, shown)
        if missing < lead and shown not in logged:
            raise ClusterError(f"{self.record.name} did not train an epoch {shown}.")
        return shown - min(lead, missing)

    def shown_at(self, count: int) -> int:
        """The other way."""
        if not (lead := max(self._leads, default=0)):
            return count
        logged = set(self._logged_epochs())
        options = (count + each for each in (0, *self._leads) if count + each in logged)
        return next((shown for shown in options if self.count_at(shown) == count), count + lead)

    def rate_in(self, count: int) -> float | None:
        """At the end of that epoch. None where reports were too far apart to tell."""
        seen = sorted(self._rates)
        at = bisect_left(seen, count)
        near = [self._rates[each] for each in seen[max(at - 1, 0) : at + 1]]
        is_sure = (at and seen[at - 1] == count - 1) or len(set(near)) == 1
        return near[0] if is_sure else None

    def own_part(self, key: str, axis: Axis, parent: "Branch") -> Series:
        """From the last point that it shares with its parent. Empty until it has one of its own."""
        series = self.record.series[key]
        if axis == "epoch":
            shared = bisect_left(series.steps, parent.shown_at(self.forked_at))
        else:
            shared = self._shared(key, parent.record.series.get(key, Series()))
        start = max(shared - 1, 0) if shared < len(series.steps) else shared
        return Series(series.steps[start:], series.values[start:])

    def _shared(self, key: str, theirs: Series) -> int:
        """A fork from between two checkpoints first makes its parent's points again."""
        own = self.record.series[key]
        if self._inherited is None:
            return len(own.values)
        most = len(own.values) if self._reached is None else self._reached.get(key, 0)
        shared, most = self._inherited.get(key, 0), min(most, len(theirs.values))
        while shared < most and own.values[shared] == theirs.values[shared]:
            shared += 1
        self._inherited[key] = shared
        return shared

    def _note(self, progress: Progress) -> None:
        done = progress.completed_epochs
        self._leads[max([progress.epoch - done, 0, *self._leads])] = done
        self._rates[done] = progress.learning_rate
        if done >= self.forked_at and not self._has_branched:
            # What it has said so far was about getting here.
            self._has_branched, self.notice = True, ""
            self._reached = self._lengths() if self._reached is None else self._reached

    def _lengths(self) -> dict[str, int]:
        return {key: len(series.values) for key, series in self.record.series.items()}

    def _logged_epochs(self) -> list[int]:
        logs = [series for key, series in self.record.series.items() if key.startswith(_EPOCH_KEYS)]
        return sorted({step + 1 for series in logs for step in series.steps})
