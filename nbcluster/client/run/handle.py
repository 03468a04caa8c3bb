"""The public face of a run."""

import warnings
from pathlib import Path
from typing import Any

from nbcluster.client import options
from nbcluster.client.flags import suggestion, whole_number
from nbcluster.client.handles import one_for_each
from nbcluster.client.run.record import printed_by
from nbcluster.client.run.stored_model import stored_model
from nbcluster.client.run.tracker import RunTracker
from nbcluster.protocol import controls, events
from nbcluster.protocol.errors import ClusterError, ClusterWarning
from nbcluster.protocol.events import State


class Run:
    """One cell on a gang of workers. `Cluster.submit` makes it.

    The controls (`pause`, `resume`, `step`, `stop` and `set`) return at once, and apply at the next
    step. All but `stop` raise `ClusterError` once the run has ended.
    """

    def __init__(self, tracker: RunTracker) -> None:
        self._tracker = tracker

    @property
    def name(self) -> str:
        """As given at submission, or else `run-1`, `run-2` and so on."""
        return self._tracker.name

    @property
    def logdir(self) -> Path:
        """The folder of its TensorBoard event files, in which it is also stored."""
        return self._tracker.logdir

    @property
    def state(self) -> State:
        """Equal to "queued", "starting", "running", "paused", "recovering", "finished", "stopped"
        or "failed". For the last three, `state.ended` is true."""
        return self._tracker.state

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._tracker.record.progress.completed_epochs

    @property
    def scalars(self) -> dict[str, list[tuple[int, float]]]:
        """Every point so far, as `{"train/epoch_loss": [(step, value), ...], ...}`."""
        with self._tracker.changed:
            return self._tracker.record.points()

    def logs(self, rank: int = 0) -> str:
        """Return what one rank has printed so far.

        Args:
            rank: From 0. `ClusterError` is raised for one that the run has never had.
        """
        whole_number("rank", rank, lowest=0, highest=self._tracker.most_ranks - 1)
        return printed_by(rank, self._tracker.events_from(0))

    def pause(self) -> None:
        """Hold all ranks after the current step."""
        self._tracker.control(controls.Pause())

    def resume(self) -> None:
        """Go on training, and pause no more."""
        self._tracker.control(controls.Resume())

    def step(self) -> None:
        """Train to the end of an epoch, then pause."""
        self._tracker.control(controls.Step())

    def stop(self) -> None:
        """End this and any later training loop. The cell finishes and its results come back."""
        self._tracker.stop()

    def set(self, epochs: int | None = None, learning_rate: float | None = None) -> None:
        """Change the current training loop.

        Args:
            epochs: Its new total, with those already done.
            learning_rate: The optimizer's new rate.

        Raises:
            ClusterError: If neither is given, or one is out of range.
        """
        if epochs is None and learning_rate is None:
            raise ClusterError("Give epochs, learning_rate or both.")
        epochs = None if epochs is None else whole_number("epochs", epochs)
        rate = None if learning_rate is None else options.learning_rate(learning_rate)
        self._tracker.control(controls.Set(epochs, rate))

    def wait(self, *states: str, timeout: float | None = None) -> State:
        """Block until the run is in one of the states, or has ended.

        After `step`, `resume` or `stop`, the pause that it is leaving does not count.

        Args:
            *states: As in `state`, such as `"paused"`. With none, it waits for the end.
            timeout: The most seconds to wait. None is no limit.

        Returns:
            The state that ended the wait. Unlike `result`, it raises nothing for a failed run.

        Raises:
            ClusterError: If one of `states` is no state.
            TimeoutError: If it has not come in time. The run goes on.
        """
        for state in states:
            if state not in list(State):
                hint = suggestion(str(state), State)
                if isinstance(state, int | float):
                    hint = f"For a time, write timeout={state}."
                raise ClusterError(f"{state!r} is not a run's state. {hint}")
        return self._tracker.wait(timeout, [State(state) for state in states])

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the run to end. Its notices are given as `ClusterWarning`s.

        Args:
            timeout: The most seconds to wait. None is no limit.

        Returns:
            By name, what the cell assigned, and copies of the inputs that it changed.

        Raises:
            RemoteError: If the run failed.
            ClusterError: If it was stopped while in line, or its results cannot be rebuilt here.
            TimeoutError: If it has not ended in time. It goes on.
        """
        tracker = self._tracker
        tracker.wait(timeout)
        if tracker.results is None and not tracker.in_place:
            for event in tracker.events_from(0):
                if isinstance(event, events.Notice):
                    warnings.warn(event.text, ClusterWarning, stacklevel=2)
        return dict(tracker.open().values)

    def checkpoint(self) -> Any:
        """Fetch the model as it was at the latest checkpoint, also after a failure.

        Returns:
            The model. For `nbcluster.epochs`, the one model in `state`, or else all of `state`.
            Of a `peft` model, a state dict without the frozen weights.

        Raises:
            ClusterError: If no checkpoint has been saved, or none can be reached.
        """
        mirror, storing = self._tracker.mirror, self._tracker.storing
        mirror.refresh()
        if not mirror.is_current and storing.latest_checkpoint() and storing.is_well:
            stored = storing.open()
            assert stored
            return stored_model(stored, self._tracker.namespace)[1]
        if mirror.position is None:
            raise ClusterError(
                f"No checkpoint of {self.name} can be reached. The first is saved when an epoch of "
                "`fit`, or of `nbcluster.epochs` with a `state`, has ended."
            )
        return mirror.open(self._tracker.namespace)

    def fork(
        self,
        epoch: int,
        *,
        name: str | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
    ) -> "Run":
        """Start a new run that shares this one's first epochs, and then goes its own way.

        This run and the notebook's variables stay as they are. The fork's values are in its
        `result`, and the files that it writes are in `files` in its log folder.

        Args:
            epoch: How many completed epochs they share.
            name: By default this run's, followed by `-fork`.
            epochs: The new total, with those that are shared. By default this run's.
            learning_rate: From then on. By default it stays as it was.

        Raises:
            ClusterError: If a value is out of range, or the epoch cannot be reached. The message
                then names the nearest that can.
        """
        changes = {"name": name, "epochs": epochs, "learning_rate": learning_rate}
        return run_handle(self._tracker.fork(epoch, **changes))

    def __repr__(self) -> str:
        return f"<Run {self.name}: {self._tracker.record.shown_state}, {self.epoch} epochs>"


run_handle = one_for_each(Run)
