"""The public face of a stored run."""

import os
import sys
import warnings
from functools import cached_property
from typing import Any

from nbcluster.client.flags import whole_number
from nbcluster.client.run import storing
from nbcluster.client.run.record import Recalled, RunRecord, printed_by
from nbcluster.client.run.stored_model import stored_model
from nbcluster.client.stored import finding
from nbcluster.client.stored.old_folders import OldFolder
from nbcluster.protocol.errors import ClusterError, ClusterWarning
from nbcluster.protocol.events import Event, Progress, State
from nbcluster.protocol.spec import Outcome
from nbcluster.store.reading import Stored

# For a folder that has only event files.
UNKNOWN = "unknown"


def load(name_or_folder: str | os.PathLike[str]) -> "StoredRun":
    """Open a stored run. It needs no cluster, and runs no code from the folder.

    Args:
        name_or_folder: A name, of which the latest run under `logs/nbcluster` is meant; or a log
            folder, which may be a URL that fsspec knows.

    Raises:
        ClusterError: If there is no such run, or its record is damaged or from a later release.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise ClusterError(f"Give a run's name or its log folder, not {name_or_folder!r}.")
    storing.flush_all()
    return StoredRun(Recollection(finding.find(name_or_folder)))


class Recollection:
    """A stored run as the views take a live one: a name and events."""

    def __init__(self, found: finding.Found) -> None:
        self.found, self.name = found, finding.name_of(found)

    @property
    def state(self) -> str:
        return self.found.record.shown_state if isinstance(self.found, Stored) else UNKNOWN

    @cached_property
    def _events(self) -> list[Event]:
        if isinstance(found := self.found, OldFolder):
            lines: list[Event] = [scalars := found.scalars()]
            epoch = len(scalars.points.get("train/epoch_loss", ()))
        else:
            lines, epoch = [*found.lines()], found.record.epoch
        return [*lines, Progress(epoch), Recalled(State.FINISHED, Outcome(), self.state)]

    def events_from(self, start: int) -> list[Event]:
        return self._events[start:]

    @cached_property
    def record(self) -> RunRecord:
        record = RunRecord(self.name)
        for event in self._events:
            record.apply(event)
        return record


class StoredRun:
    """A run as its log folder had it when `load` was called."""

    def __init__(self, run: Recollection) -> None:
        self._run, self._record = run, run.record

    @property
    def name(self) -> str:
        """As given at submission, or else `run-1`, `run-2` and so on."""
        return self._run.name

    @property
    def state(self) -> str:
        """As `Run.state`; or "interrupted" if storing was cut off before the run's end, as by a
        power cut; or "unknown" for a folder that has only event files."""
        return self._record.shown_state

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._record.progress.completed_epochs

    @property
    def scalars(self) -> dict[str, list[tuple[int, float]]]:
        """Every point, as in `Run.scalars`."""
        return self._record.points()

    def logs(self, rank: int = 0) -> str:
        """Return what one rank has printed, over all the times that the run was resumed.

        Args:
            rank: From 0. `ClusterError` is raised for one that the run has never had.
        """
        ranks = found.record.ranks if isinstance(found := self._run.found, Stored) else 1
        whole_number("rank", rank, lowest=0, highest=max(ranks, 1) - 1)
        return printed_by(rank, self._run.events_from(0))

    def checkpoint(self) -> Any:
        """Rebuild the model as it was at the latest stored checkpoint.

        Like `pickle`, this runs code from the folder, so use it only on runs that you trust.

        Returns:
            What `Run.checkpoint` does.

        Raises:
            ClusterError: If there is no checkpoint, or this Python or Keras cannot rebuild it. The
                message then names its file of weights.
        """
        stored = finding.with_checkpoints(self._run.found)
        entry, model = stored_model(stored, vars(sys.modules["__main__"]))
        if self.state == State.FINISHED and entry.moment.epochs < self.epoch:
            text = f"This is {self.name} as it was {entry.where}. Its last epochs were not saved."
            warnings.warn(text, ClusterWarning, stacklevel=2)
        return model

    def __repr__(self) -> str:
        return f"<StoredRun {self.name}: {self.state}, {self.epoch} epochs>"
