"""A handle on one run."""

import shlex
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from nbcluster.client import options
from nbcluster.client.connect.connection import Connection, SchedulerLostError
from nbcluster.client.run.attaching import RebuiltInputs
from nbcluster.client.run.delivery import FetchedValues, FileDelivery
from nbcluster.client.run.eventfiles import EventFiles
from nbcluster.client.run.mirror import CheckpointMirror
from nbcluster.client.run.record import RunRecord
from nbcluster.cluster.scheduler.displays import DisplayBudget
from nbcluster.protocol import controls, events
from nbcluster.protocol.blobs import Bytes
from nbcluster.protocol.errors import ClusterError, ClusterWarning, RemoteError
from nbcluster.protocol.events import Event, State
from nbcluster.protocol.spec import Blob, Failure, Outcome, Parcel, RunSpec
from nbcluster.shipping.results import Results


class Fetched(Protocol):
    parcel: Parcel

    def open(self, blob: Blob) -> Bytes: ...


# A sweep takes a trial's files and values itself.
Keep = Callable[[Outcome], Fetched | None]


class Run:
    """One cell on a gang of workers. `Cluster.submit` makes it."""

    def __init__(
        self,
        connection: Connection,
        spec: RunSpec,
        folder: Path,
        logdir: Path,
        namespace: dict[str, Any],
        anchors: list[object] | None,
        keep: Keep | None = None,
        in_place: bool | None = None,
    ) -> None:
        """With no `anchors`, another kernel has submitted it."""
        self._keep = keep
        self._connection = connection
        self._id, self._seed = spec.id, spec.seed
        self._workers = self._most_ranks = spec.workers[1] if spec.workers else 1
        self._inputs = spec.inputs if anchors is None else None
        self._rebuilt: RebuiltInputs | None = None
        self._mirror = CheckpointMirror(connection, spec.id)
        self._folder, self._logdir = folder, logdir
        self._namespace, self._anchors = namespace, anchors or []
        self._in_place = spec.in_place if in_place is None else in_place
        self._delivery = FileDelivery(connection, folder, spec.files, logdir)
        self._record = RunRecord(spec.name)
        self._events: list[Event] = []
        self._displays = DisplayBudget()
        self._changed = threading.Condition()
        self._opening = threading.Lock()
        self._fetched: Fetched | None = None
        self._results: Results | None = None
        # This kernel has stopped following it, though it may have gone on.
        self._is_abandoned = False
        self._started = time.time()
        self._ended: float | None = None
        self._files: EventFiles | None = EventFiles(logdir, spec.id)
        threading.Thread(target=self._follow, name=f"nbcluster {spec.name}", daemon=True).start()

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def logdir(self) -> Path:
        """The folder of its TensorBoard event files."""
        return self._logdir

    @property
    def state(self) -> State:
        """queued, starting, running, paused, recovering, finished, stopped or failed."""
        return self._record.state

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._record.progress.completed_epochs

    @property
    def scalars(self) -> dict[str, list[tuple[int, float]]]:
        """Every point so far, as {"train/epoch_loss": [(step, value), ...], ...}."""
        with self._changed:
            return {
                key: list(zip(series.steps, series.values, strict=True))
                for key, series in self._record.series.items()
            }

    def logs(self, rank: int = 0) -> str:
        """What one rank has printed so far."""
        options.whole_number("rank", rank, lowest=0, highest=self._most_ranks - 1)
        return "".join(_text_of(event, rank) for event in self._events_from(0))

    def pause(self) -> None:
        """Hold all ranks after the current step."""
        self._steer(controls.Pause())

    def resume(self) -> None:
        self._steer(controls.Resume())

    def step(self) -> None:
        """Train to the end of an epoch, then pause."""
        self._steer(controls.Step())

    def stop(self) -> None:
        """End this and any later training loop. The cell finishes and its results come back."""
        if not self.state.ended:
            self._connection.control(self._id, controls.Stop())

    def set(self, epochs: int | None = None, learning_rate: float | None = None) -> None:
        """Change the current training loop's total epochs or learning rate."""
        if epochs is None and learning_rate is None:
            raise ClusterError("Give epochs, learning_rate or both.")
        self._steer(
            controls.Set(
                None if epochs is None else options.whole_number("epochs", epochs),
                None if learning_rate is None else options.learning_rate(learning_rate),
            )
        )

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait, then return what the cell assigned or changed. Raises RemoteError if it failed."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.state.ended, timeout):
                raise TimeoutError(f"The run {self.name} is still {self.state} after {timeout} s.")
        if self._results is None and not self._in_place:
            for event in self._events_from(0):
                if isinstance(event, events.Notice):
                    warnings.warn(event.text, ClusterWarning, stacklevel=2)
        return dict(self._open().values)

    def checkpoint(self) -> Any:
        """The model as it was at the latest checkpoint, also after a failure.

        For `nbcluster.epochs`, that is the one model in `state`, or else all of `state`.
        """
        self._mirror.refresh()
        if self._mirror.position is None:
            raise ClusterError(
                f"No checkpoint of {self.name} can be reached. The first is saved when an epoch of "
                "`fit`, or of `nbcluster.epochs` with a `state`, has ended."
            )
        return self._mirror.open(self._namespace)

    def __repr__(self) -> str:
        return f"<Run {self.name}: {self.state}, {self.epoch} epochs>"

    def _steer(self, control: controls.Control) -> None:
        if self.state.ended:
            raise ClusterError(f"The run {self.name} has already ended: it {self.state}.")
        self._connection.control(self._id, control)

    def _kill(self) -> None:
        self._connection.control(self._id, controls.Kill())

    def _events_from(self, start: int, wait: float = 0) -> list[Event]:
        with self._changed:
            self._changed.wait_for(lambda: len(self._events) > start, wait)
            return self._events[start:]

    def _open(self) -> Results:
        """Unpickle the results, once, in the caller's thread: Keras's settings are per thread."""
        outcome = self._record.outcome
        assert outcome is not None
        if outcome.failure:
            raise RemoteError(outcome.failure)
        if not self._record.has_results:
            raise ClusterError(f"{self.name} was stopped while in line, so its cell never ran.")
        with self._opening:
            if self._results is None:
                self._results = self._unpickle()
                self._fetched, self._anchors, self._rebuilt = None, [], None
            return self._results

    def _unpickle(self) -> Results:
        assert self._fetched is not None
        # Functions from the cell need its other names, which must not enter the caller's dict.
        namespace = self._namespace if self._in_place else dict(self._namespace)
        try:
            anchors = self._rebuilt.open(namespace) if self._rebuilt else self._anchors
            results = Results.open(self._fetched.parcel, self._fetched.open, namespace, anchors)
        except ModuleNotFoundError as error:
            raise ClusterError(
                f"The cell's results need the package {error.name}, which the workers have but "
                "this notebook does not. Install it here, or `del` the names that use it at the "
                "end of the cell."
            ) from None
        except Exception as error:
            raise ClusterError(
                f"The cell's results could not be rebuilt here ({error!r}). Check that the "
                "notebook and the workers have the same package versions."
            ) from error
        if self._rebuilt:
            results.adopt_inputs(self._rebuilt.values, namespace)
        if not self._in_place:
            namespace.update(results.values)
        return results

    def _follow(self) -> None:
        received = 0
        try:
            while not self.state.ended:
                for event in self._connection.events(self._id, received):
                    received += 1
                    if isinstance(event, events.Scalars):
                        self._write_event_files(event)
                    elif isinstance(event, events.Checkpointed):
                        self._mirror.note_new()
                    elif isinstance(event, events.Formed):
                        self._workers = event.workers
                        self._most_ranks = max(self._most_ranks, event.ranks)
                    self._publish(
                        self._collect(event) if isinstance(event, events.Ended) else event
                    )
            if not self._is_abandoned:
                self._connection.claimed(self._id)
        except SchedulerLostError as error:
            self._abandon(f"{error} If the run has gone on, `%cluster attach` then rejoins it.")
        except Exception as error:
            # Whatever went wrong, nobody may be left waiting.
            self._abandon(str(error) or repr(error))
        finally:
            self._mirror.close(keep=self.state is State.FAILED)
            if self._files:
                self._files.close()

    def _write_event_files(self, scalars: events.Scalars) -> None:
        try:
            if self._files:
                self._files.write(scalars)
        except OSError as error:
            self._files = None
            advice = "Training goes on; --logdir chooses another folder."
            self._publish(events.Notice(f"The event files cannot be written: {error}. {advice}"))

    def _collect(self, ended: events.Ended) -> events.Ended:
        """Fetch the results first, so that a run that has ended no longer needs the cluster."""
        outcome = ended.outcome
        if self._keep:
            self._fetched = self._keep(outcome)
        else:
            for problem in self._delivery.deliver(outcome.files):
                self._publish(events.Notice(problem))
            if outcome.values:
                self._fetched = FetchedValues(self._connection, outcome.values)
        if outcome.values and self._inputs:
            self._rebuilt = RebuiltInputs(self._connection, self._inputs)
        if outcome.failure:
            self._anchors = []
            self._mirror.close(keep=True)
            failure = self._with_offer(_with_hint(outcome.failure, self._namespace, self._folder))
            return replace(ended, outcome=replace(outcome, failure=failure))
        return ended

    def _abandon(self, reason: str) -> None:
        self._is_abandoned = not self.state.ended
        failure = self._with_offer(Failure("", reason))
        self._publish(events.Ended(State.FAILED, Outcome(failure=failure)))

    def _with_offer(self, failure: Failure) -> Failure:
        if (position := self._mirror.position) is None:
            return failure
        call = f"nbcluster.current().attach({self.name!r}).checkpoint()"
        return replace(failure, advice=f"`{call}` gives the model as it was {position}.")

    def _publish(self, event: Event) -> None:
        with self._changed:
            if not self.state.ended:
                self._events.append(event)
                if isinstance(event, events.Display):
                    dropped = self._displays.add(len(self._events) - 1, event)
                    for number, stand_in in dropped.items():
                        self._events[number] = stand_in
                self._record.apply(event)
                self._ended = time.time() if self.state.ended else None
                self._changed.notify_all()


def _text_of(event: Event, rank: int) -> str:
    if isinstance(event, events.Output) and event.rank == rank:
        return event.text
    if isinstance(event, events.Display) and rank == 0:
        return str(event.data.get("text/plain", "")).removesuffix("\n") + "\n"
    return ""


def _with_hint(failure: Failure, namespace: dict[str, Any], folder: Path) -> Failure:
    """Name the flag for a variable or file that exists here but was not sent."""
    missing, hint = failure.missing, ""
    if missing and failure.kind == "NameError" and missing in namespace:
        hint = f"The notebook has `{missing}`, but the cell does not name it: add `-i {missing}`."
    elif missing and failure.kind != "NameError" and (folder / missing).exists():
        hint = f"The notebook has it, but it was not sent: add `--upload {shlex.quote(missing)}`."
        if Path(missing).is_absolute():
            hint = "An absolute path is looked up on the worker. A relative one is sent from here."
    elif missing and failure.kind != "NameError" and not Path(missing).is_absolute():
        hint = f"It is not in the notebook's folder, {folder}, either."
    return replace(failure, message=f"{failure.message}\n{hint}") if hint else failure
