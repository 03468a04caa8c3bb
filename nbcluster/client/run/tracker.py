"""Following one run: its events, its event files and its results."""

import math
import shlex
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from nbcluster.client.connect.connection import Connection, SchedulerLostError
from nbcluster.client.dask_client import POLL_SECONDS
from nbcluster.client.run.album import Album
from nbcluster.client.run.delivery import FileDelivery, OpenBlob, download_files, fetch_values
from nbcluster.client.run.hints import with_hint
from nbcluster.client.run.mirror import CheckpointMirror
from nbcluster.client.run.permit import Permit
from nbcluster.client.run.record import Detached, RunRecord
from nbcluster.client.run.storing import RunStoring
from nbcluster.client.run.stream import EventStream
from nbcluster.client.run.tensorboard_log import TensorBoardLog
from nbcluster.cluster.scheduler.displays import DisplayBudget
from nbcluster.protocol import controls, events
from nbcluster.protocol.errors import ClusterError, RemoteError
from nbcluster.protocol.events import Event, State
from nbcluster.protocol.media import Media
from nbcluster.protocol.spec import Failure, Outcome, Parcel, RunSpec
from nbcluster.protocol.summary import RunSummary
from nbcluster.shipping import random_state
from nbcluster.shipping.inputs import open_inputs
from nbcluster.shipping.results import Results
from nbcluster.store.journal import Line, curves_and_marks

# A sweep takes a trial's files and values itself.
TakeOutcome = Callable[[Outcome, Permit], OpenBlob]
# A run's end waits this long for it to be stored. The rest is stored meanwhile.
_STORING_SECONDS = 2


class Host(Protocol):
    """The session that a run goes through."""

    connection: Connection

    def supply(self, spec: RunSpec, names: list[str], say: Callable[[str], None]) -> None:
        """Send packages that a worker waits for."""

    def fork(self, parent: "RunTracker", epoch: int, **changes: Any) -> "RunTracker": ...

    def submit_again(self, run: "RunTracker", send_inputs: Callable[[], None]) -> RunSpec: ...


class RunTracker:
    """Its thread writes `record` under `changed`, and other threads read."""

    def __init__(
        self,
        host: Host,
        spec: RunSpec,
        folder: Path,
        logdir: Path,
        namespace: dict[str, Any],
        anchors: list[object] | None,
        *,
        take_outcome: TakeOutcome | None = None,
        in_place: bool | None = None,
        summary: RunSummary | None = None,
        history: Sequence[Line] = (),
        send_inputs: Callable[[], None] | None = None,
    ) -> None:
        """With no `anchors`, its results are copies: it is a fork, or another kernel has submitted
        it, and `summary` says when. `history` is what it shares with a stored run."""
        self._take_outcome, self._send_inputs = take_outcome, send_inputs
        self._host, self._connection = host, host.connection
        self.name, self.seed = spec.name, spec.seed
        self.parent = spec.origin.parent if spec.origin else None
        self.forked_at = spec.origin.shared_epochs if spec.origin else 0
        self.forks: list[RunTracker] = []
        self.is_trial = take_outcome is not None
        self.workers = self.most_ranks = spec.workers[1] if spec.workers else 1
        self._inputs = spec.inputs if anchors is None else None
        self._fetched_inputs: OpenBlob | None = None
        self._folder, self.logdir = folder, logdir
        self.namespace, self._anchors = namespace, anchors or []
        self.in_place = spec.in_place if in_place is None else in_place
        # A fork's files would take the place of its parent's.
        home, sent = (logdir / "files", []) if self.parent else (folder, spec.files)
        self._delivery = FileDelivery(home, sent, logdir)
        self._permit = Permit()
        self.record = RunRecord(spec.name)
        self.album = Album()
        self._events: list[Event] = []
        self._states: list[State] = []
        # It has been told to go on, so the pause that it is still in does not count.
        self._is_unpausing = self._is_stopping = False
        self._displays = DisplayBudget()
        self.changed = threading.Condition()
        self._opening = threading.Lock()
        self._fetched: OpenBlob | None = None
        self.results: Results | None = None
        # The notebook's seeded generators as the cell took them. None if it follows its own seed.
        self.generators: random_state.State | None = None
        self.seedings = 0
        # This kernel has stopped following it, though it may have gone on.
        self.is_abandoned = False
        self.started_at = time.time()
        # When it ended, if that was before this kernel attached.
        self._ended_earlier: float | None = None
        if summary:
            if summary.seconds_since_end is not None:
                self._ended_earlier = self.started_at = time.time() - summary.seconds_since_end
            self.started_at -= summary.seconds_waited + (summary.seconds_run or 0)
        self.ended_at: float | None = None
        # Until it has reached its checkpoint, and so is known to fit, it changes nothing here.
        self._is_unproven = bool(spec.origin and not summary)
        shared = curves_and_marks(history)
        # Of each series, how much it has from the checkpoint that it begins at.
        self.counts = spec.origin.counts.points if spec.origin else {}
        self._log = TensorBoardLog(
            *(logdir, (spec.storage or spec).id, shared if self._is_unproven else None),
            *(self.counts, self.album, self.notice),
        )
        for event in shared:
            self._publish(event)
        if spec.origin:
            self._publish(events.Progress(spec.origin.counts.moment.epochs))
        is_anothers = (
            summary and summary.kernel_is_connected and spec.kernel != host.connection.kernel
        )
        self._take_spec(spec, stores=not is_anothers)
        threading.Thread(target=self._follow, name=f"nbcluster {spec.name}", daemon=True).start()

    @property
    def state(self) -> State:
        return self.record.state

    def is_wanted(self) -> bool:
        return not (self._is_stopping or self.state.ended or self._permit.is_withdrawn)

    def fork(self, epoch: int, **changes: Any) -> "RunTracker":
        self.forks.append(fork := self._host.fork(self, epoch, **changes))
        fork.album.begin_with(self.album.up_to(fork.counts))
        return fork

    def control(self, control: controls.Control) -> None:
        if self.state.ended:
            raise ClusterError(f"The run {self.name} has already ended: it {self.state}.")
        if not isinstance(control, controls.Set):
            self._is_unpausing = self.state is State.PAUSED and control != controls.Pause()
        self._connection.control(self.id, control)

    def stop(self) -> None:
        if not self.state.ended:
            self._is_unpausing, self._is_stopping = self.state is State.PAUSED, True
            self._connection.control(self.id, controls.Stop())

    def kill(self) -> None:
        """Also if it has ended there, and its results are on their way."""
        self._permit.withdraw()
        self._connection.control(self.id, controls.Kill())

    def wait(self, timeout: float | None = None, states: Collection[State] = ()) -> State:
        """For its end, or for one of `states`, however briefly it is in that."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self.changed:
            seen, passed = len(self._states), [self.state]
            if self._is_unpausing and self.state is State.PAUSED:
                passed = []
            while not (found := [state for state in passed if state in states or state.ended]):
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError(
                        f"The run {self.name} is still {self.state} after {timeout} s."
                    )
                self.changed.wait(min(left, POLL_SECONDS))
                seen, passed = len(self._states), self._states[seen:]
            return found[0]

    def events_from(self, start: int, wait: float = 0) -> list[Event]:
        with self.changed:
            self.changed.wait_for(lambda: len(self._events) > start, wait)
            return self._events[start:]

    def open(self) -> Results:
        """Unpickle the results, once, in the caller's thread: Keras's settings are per thread."""
        outcome = self.record.outcome
        assert outcome is not None
        if outcome.failure:
            raise RemoteError(outcome.failure)
        if not outcome.values:
            raise ClusterError(f"{self.name} was stopped while in line, so its cell never ran.")
        with self._opening:
            if self.results is None:
                self.results = self._unpickle(outcome.values)
                self._fetched, self._anchors, self._fetched_inputs = None, [], None
            return self.results

    def _unpickle(self, parcel: Parcel) -> Results:
        assert self._fetched is not None
        # Functions from the cell need its other names, which must not enter the caller's dict.
        namespace = self.namespace if self.in_place else dict(self.namespace)
        anchors, inputs = self._anchors, dict[str, Any]()
        try:
            # The results refer to the objects that were sent, which an attaching kernel never had.
            if self._inputs and self._fetched_inputs:
                anchors = open_inputs(self._inputs, self._fetched_inputs, namespace, inputs)
            results = Results.open(parcel, self._fetched, namespace, anchors)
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
        if self.generators is not None:
            random_state.take_back(self.generators, results.generators)
            self.generators = None
        if self._inputs:
            results.adopt_inputs(inputs, namespace)
        if not self.in_place:
            namespace.update(results.values)
        return results

    def _take_spec(self, spec: RunSpec, *, stores: bool = True) -> None:
        self.spec, self.id = spec, spec.id
        self.mirror = CheckpointMirror(self._connection, spec.id)
        self.storing = RunStoring(self._connection, spec, self.notice, writes=stores)

    def _submit_again(self) -> str:
        assert self._send_inputs
        was_paused = self._states[-2:-1] == [State.PAUSED]
        self.storing.flush(close=True)
        self.mirror.close(keep=False)
        self._take_spec(self._host.submit_again(self, self._send_inputs))
        if was_paused:
            self._connection.control(self.id, controls.Pause())
        return self.id

    def _follow(self) -> None:
        again = self._submit_again if self._send_inputs else None
        stream = EventStream(self._connection, self.spec, again, self.is_wanted)
        try:
            while not self.state.ended:
                for event in stream.read():
                    self._take(event)
            if not self.is_abandoned:
                self._connection.claimed(self.id)
        except SchedulerLostError as error:
            advice = "If the run has gone on, `%cluster attach` then rejoins it."
            self.abandon(f"{error} {advice}", may_go_on=True)
        except Exception as error:
            # Whatever went wrong, nobody may be left waiting.
            self.abandon(str(error) or repr(error))
        finally:
            self.mirror.close(keep=self.state is State.FAILED)
            self.album.close()
            self._send_inputs = None
            self._log.close()

    def _take(self, event: Event) -> None:
        self.storing.note(event)
        if self.state.ended:
            return
        if not self._permit.is_withdrawn:
            self._log.take(event)
        match event:
            case Media():
                self.album.add(event)
                return
            case events.StateChanged(State.RUNNING):
                self._is_unproven = False
            case events.Checkpointed():
                self.mirror.note_new(is_stored=self.storing.is_well)
            case events.PackagesWanted():
                self._host.supply(self.spec, event.names, self.notice)
            case events.Formed():
                self.workers = event.workers
                self.most_ranks = max(self.most_ranks, event.ranks)
            case events.Ended():
                self.storing.copy_event_files(self.logdir)
                files = [] if self._is_unproven else event.outcome.files
                self._end(replace(event, outcome=replace(event.outcome, files=files)))
                return
        self._publish(event)

    def _end(self, ended: events.Ended) -> None:
        """Fetch the results first, so that a run that has ended no longer needs the cluster."""
        outcome = ended.outcome
        if not (outcome.values or outcome.files):
            self._publish(self._collect(ended))
            return
        if self.parent and outcome.files:
            self.notice(f"The files that the fork wrote are in {self.logdir / 'files'}.")
        with closing(self._delivery):
            if not self._take_outcome and not self._permit.is_withdrawn:
                fetch = partial(download_files, self._connection, self._permit)
                self._delivery.fetch(outcome.files, fetch)
            try:
                ended = self._collect(ended)
            except Exception:
                # The files are worth having without the values.
                self._place_files(None)
                raise
            self._place_files(ended)

    def _place_files(self, ended: events.Ended | None) -> None:
        """In one step with the run's end, so that it cannot be abandoned between the two."""
        with self._permit.held(is_last=True):
            for problem in self._delivery.place():
                self._publish(events.Notice(problem))
            if ended:
                self._publish(ended)

    def _collect(self, ended: events.Ended) -> events.Ended:
        outcome = ended.outcome
        if self._take_outcome:
            self._fetched = self._take_outcome(outcome, self._permit)
        elif outcome.values:
            self._fetched = fetch_values(self._connection, outcome.values)
        if outcome.values and self._inputs:
            self._fetched_inputs = fetch_values(self._connection, self._inputs)
        self.storing.flush(_STORING_SECONDS)
        if outcome.failure:
            self._anchors = []
            self.mirror.close(keep=True)
            failure = with_hint(outcome.failure, outcome.files, self.namespace, self._folder)
            return replace(ended, outcome=replace(outcome, failure=self._with_offer(failure)))
        return ended

    def notice(self, text: str) -> None:
        self._publish(events.Notice(text))

    def abandon(self, reason: str, *, may_go_on: bool = False) -> None:
        """From here on, nothing of the run reaches the notebook."""
        self._permit.withdraw()
        self.is_abandoned |= not self.state.ended
        failure = self._with_offer(Failure("", reason))
        kind = Detached if may_go_on else events.Ended
        self._publish(kind(State.FAILED, Outcome(failure=failure)))

    def _with_offer(self, failure: Failure) -> Failure:
        stored = None if self._is_unproven else self.storing.latest_checkpoint()
        offers = []
        if where := self.mirror.position or (stored and stored.where):
            call = f"nbcluster.current().attach({self.name!r}).checkpoint()"
            offers.append(f"`{call}` gives the model as it was {where}.")
        if stored and not failure.kind and not self.is_trial:
            offers.append(f"`%%cluster --resume {shlex.quote(self.name)}` goes on {stored.where}.")
        return replace(failure, advice=" ".join(offers)) if offers else failure

    def _publish(self, event: Event) -> None:
        with self.changed:
            if not self.state.ended:
                self._events.append(event)
                if isinstance(event, events.Display):
                    dropped = self._displays.add(len(self._events) - 1, event)
                    for number, stand_in in dropped.items():
                        self._events[number] = stand_in
                self.record.apply(event)
                if isinstance(event, events.StateChanged | events.Ended):
                    self._states.append(event.state)
                    self._is_unpausing = False
                self.ended_at = (self._ended_earlier or time.time()) if self.state.ended else None
                self.changed.notify_all()
