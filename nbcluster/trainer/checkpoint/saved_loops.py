"""Saving a cell's training loops as they go, and skipping to that point in a later pass."""

import errno
import random
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import numpy as np

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.checkpoint import USABLE_FORMATS, Part, Position, Snapshot
from nbcluster.protocol.controls import Set
from nbcluster.protocol.errors import DISK_ADVICE, ClusterError
from nbcluster.protocol.events import Notice, State, StateChanged
from nbcluster.protocol.frames import checkpoint_folder
from nbcluster.protocol.history import Counts
from nbcluster.protocol.orders import Execute, Finished, Saved, Unsaved
from nbcluster.protocol.spec import Failure, File, Outcome, Parcel
from nbcluster.shipping import stable_names
from nbcluster.shipping.standalone import pack_alone
from nbcluster.trainer.checkpoint import differences
from nbcluster.trainer.checkpoint.policy import CheckpointPolicy
from nbcluster.trainer.checkpoint.shards import Shards, ShardWriter
from nbcluster.trainer.checkpoint.snapshot import CheckpointState, OtherWeightsError, Snapshotter
from nbcluster.trainer.checkpoint.stored_loop import StoredLoop, refusal
from nbcluster.trainer.core import seeds
from nbcluster.trainer.core.channel import Channel
from nbcluster.trainer.core.controls import Controls, Loop
from nbcluster.trainer.core.reporting import Reporter
from nbcluster.trainer.core.tracebacks import is_the_users
from nbcluster.trainer.core.workspace import Workspace


class Checkpoints:
    """One for each cell. A loop inside one that saves is part of that loop's epoch."""

    def __init__(
        self,
        order: Execute,
        channel: Channel,
        blobs: BlobStore,
        workspace: Workspace,
        namespace: dict[str, Any],
        checkpoint_state: CheckpointState | None,
        controls: Controls,
        reporter: Reporter,
        policy: CheckpointPolicy,
    ) -> None:
        self.order, self.channel, self.blobs, self.workspace = order, channel, blobs, workspace
        self.namespace, self.checkpoint_state = namespace, checkpoint_state
        self.controls, self.reporter, self.policy = controls, reporter, policy
        checkpoint = order.resumption.checkpoint if order.resumption else None
        if checkpoint and checkpoint.format not in USABLE_FORMATS:
            raise ClusterError(f"The checkpoint has format {checkpoint.format}. Upgrade nbcluster.")
        self._earlier = {s.position.loop: s for s in checkpoint.snapshots} if checkpoint else {}
        self.last_loop = max(self._earlier, default=None)
        controls.is_catching_up = checkpoint is not None
        self._loops = self.saves = 0
        self.shards = Shards()
        self.inputs: dict[str, Any] = {}
        # As the first loop began.
        self._arrays: differences.Arrays | None = None
        self._loops_to_reach = (checkpoint and checkpoint.counts.moment.loops) or 0
        # The lines from which loops have begun.
        self.callers: set[tuple[int, ...]] = set()

    def begin(self, loop: Loop, state: object, model: object) -> "SavedLoop | None":
        if self.controls.is_in_saved_loop or self.checkpoint_state is None:
            return None
        number, self._loops = self._loops, self._loops + 1
        began = time.monotonic()
        self.shards.settle()
        if self._arrays is None and self.order.spec.storage:
            self._arrays = self.arrays()
        saved = SavedLoop(self, number, loop, state, model, self._earlier.get(number))
        self.policy.note_surveyed(time.monotonic() - began)
        return saved

    def own_state_of_next_loop(self) -> Any:
        """What its `describe` gave, if it is to go on from a checkpoint."""
        earlier = None if self.controls.is_in_saved_loop else self._earlier.get(self._loops)
        part = earlier and earlier.parts[self.order.rank % len(earlier.parts)]
        return part and stable_names.loads(self.blobs.open(part.extras))["own"]

    def arrays(self, *, with_shares: bool = True) -> differences.Arrays:
        return differences.arrays_in(self.namespace, self.inputs, with_shares=with_shares)

    def unchanged_arrays(self) -> differences.Arrays:
        """The others are no data, but what the training has made."""
        return dict(self.arrays().items() & (self._arrays or {}).items())

    def check_reach(self, *, has_ended: bool) -> None:
        """At the cell's end, or at a loop that saves nothing. An edited cell may have lost the loop
        that the stored checkpoint is in."""
        is_past = has_ended or (self.reporter.moment.loops or 0) >= self._loops_to_reach
        is_inner = self.controls.is_in_saved_loop
        if self.order.spec.origin and self.controls.is_catching_up and is_past and not is_inner:
            raise refusal(["it no longer has the training loop that was saved"])


class SavedLoop:
    def __init__(
        self,
        cell: Checkpoints,
        number: int,
        loop: Loop,
        state: object,
        model: object,
        earlier: Snapshot | None,
    ) -> None:
        self._cell, self._number, self._loop, self._model = cell, number, loop, model
        frames = _users_frames()
        self._lines = [frame.f_lineno for frame in frames]
        functions = [frame for frame in frames if frame.f_locals is not frame.f_globals]
        assert cell.checkpoint_state
        self._snapshotter = Snapshotter(cell.checkpoint_state, cell.namespace, functions, state)
        self._files_before = cell.workspace.stamps()
        # The loop's own state: its steps into the epoch, and anything else as plain data.
        self.describe: Callable[[], tuple[int, object]] = lambda: (0, None)
        loop.save, spec = self._save, cell.order.spec
        # Many short loops from one line would spend their time on it.
        is_new = tuple(self._lines) not in cell.callers
        loop.saves_its_end = bool(spec.storage and spec.limits.checkpoint_share and is_new)
        cell.callers.add(tuple(self._lines))
        # As the cell has them, before any control.
        self._asked = loop.epochs, loop.peak_rate or loop.learning_rate()
        # Set if the checkpoint is that of another run, whose cell and inputs may have differed.
        self._stored: StoredLoop | None = None
        self.resumes_at = earlier.position if earlier else None
        self.earlier_ranks = len(earlier.parts) if earlier else None
        if earlier:
            self._shards = earlier.shards
            self._part = earlier.parts[cell.order.rank % len(earlier.parts)]
            self._extras = stable_names.loads(cell.blobs.open(self._part.extras))
            if self._extras["run"] != spec.id:
                self._stored = StoredLoop(
                    *(self._extras, self._snapshotter),
                    cell.arrays(with_shares=len(cell.order.peers) == self.earlier_ranks),
                    differences.numbers_in(cell.namespace, cell.inputs),
                    self._asked,
                )
            elif self._extras["lines"] != self._lines:
                raise self.refusal("the cell reached its training loops in another order")

    @property
    def own_state(self) -> Any:
        """What `describe` gave when the checkpoint was saved."""
        return self._extras["own"]

    def refusal(self, difference: str) -> ClusterError:
        if self._stored:
            return self._stored.refusal(difference)
        return ClusterError(
            f"The run cannot go on from its checkpoint: on running the cell again, {difference}. "
            "Keep what comes before a training loop free of the time, the machine and the number "
            "of workers."
        )

    def restore(self, spared: Collection[int] = ()) -> bool:
        """False if a model or optimizer must first be used, so that it has its variables."""
        cell, extras = self._cell, self._extras
        if self._stored:
            self._stored.check()
        try:
            with cell.shards.loading(self._shards, self.earlier_ranks or 0):
                if not self._snapshotter.restore(self._part.state, cell.blobs.open, spared):
                    return False
        except KeyError as error:
            raise self.refusal(f"it did not make the same variables ({error} is gone)") from None
        except OtherWeightsError as error:
            raise self.refusal(str(error)) from None
        cell.workspace.restore(self._part.files)
        cell.workspace.received.update(extras["received"])
        if self.earlier_ranks and cell.order.rank >= self.earlier_ranks:
            # A new rank has taken another's part, so these files are not its own either.
            cell.workspace.received.update(file.path for file in self._part.files)
        cell.reporter.load(extras["reporter"])
        self._loop.begun, total = extras["loop"]
        if self._stored:
            total = self._stored.total(is_last=self._number == cell.last_loop)
            cell.reporter.set_epochs(total)
        if total != self._loop.epochs:
            self._loop.epochs = total
            self._loop.on_new_total(total)
        random.setstate(extras["random"][0])
        np.random.set_state(extras["random"][1])
        if entropy := seeds.entropy():
            entropy.setstate(extras["random"][2])
        return True

    def resume(self, wound: Collection[object] = ()) -> None:
        """The loop is at its checkpoint. If that was the run's latest, the run is going again."""
        cell, ids = self._cell, set(map(id, wound))
        behind = [
            name for name, value in self._snapshotter.iterators.items() if id(value) not in ids
        ]
        if names := ", ".join(f"`{name}`" for name in (*behind, *self._extras["unsaved"])):
            cell.reporter.outbox.notice(
                f"The checkpoint could not hold {names}, which is as it was when the loop began. "
                "If the loop depends on it, the result will differ from an undisturbed run's."
            )
        origin = cell.order.spec.origin
        is_fork = bool(origin and origin.parent)
        for text in self._stored.notices(is_fork=is_fork) if self._stored else ():
            cell.reporter.outbox.notice(text)
        if self._number == cell.last_loop:
            cell.reporter.outbox.add(StateChanged(State.RUNNING))
            own = None if self._stored else self._extras["controls"]
            label = "recovered" if own else None if is_fork else "resumed"
            cell.controls.catch_up(own, self._extras["changes"], label)
            if self._stored and self._stored.has_new_total and not is_fork:
                # On record, so that it comes after any earlier total when a fork replays them.
                cell.controls.apply(Set(epochs=self._loop.epochs))

    def _save(self, is_last: bool) -> None:
        cell, began = self._cell, time.monotonic()
        cell.saves += 1
        report: Saved | Unsaved
        try:
            with cell.shards.saving() as writer:
                report = self._write(is_last, writer)
        except Exception as error:
            report = Unsaved(cell.order.spec.id, cell.saves)
            self._report_failure(error, is_last)
        cell.policy.note_written(began)
        cell.channel.send(report)
        if is_last:
            # The worker ends this process. Unwinding would run the cell's `finally` blocks.
            threading.Event().wait()
        if cell.order.rank == 0:
            cell.policy.keep_up()

    def _write(self, is_last: bool, writer: ShardWriter) -> Saved:
        cell, loop = self._cell, self._loop
        steps, own = self.describe()
        entropy = seeds.entropy()
        extras = {
            "run": cell.order.spec.id,
            "lines": self._lines,
            "own": own,
            "received": cell.workspace.received,
            "loop": (loop.begun, loop.epochs),
            # This also sends the scalars so far, which a later pass will not make again.
            "reporter": cell.reporter.save(),
            "controls": cell.controls.save(),
            "changes": cell.controls.changes,
            "random": (random.getstate(), np.random.get_state(), entropy and entropy.getstate()),
        }
        is_stored = cell.order.spec.storage is not None
        if is_stored:
            extras |= {
                "asked": self._asked,
                "rate": loop.learning_rate(),
                "outlines": self._snapshotter.outlines(),
                "arrays": cell.unchanged_arrays(),
                "numbers": differences.numbers_in(cell.namespace, cell.inputs),
            }
        store = BlobStore(checkpoint_folder(cell.workspace.scratch, cell.saves))
        state = self._snapshotter.pack(store.add)
        extras["unsaved"] = self._snapshotter.unsaved
        files = cell.workspace.save_changes(self._files_before, store)
        assert cell.checkpoint_state
        shards = writer.write(store, cell.checkpoint_state.models_in(self._model))
        model = self._pack_model(store, writer) if cell.order.rank == 0 else None
        reporter, points = cell.reporter, cell.reporter.outbox.counts
        return Saved(
            cell.order.spec.id,
            cell.saves,
            Position(self._number, loop.begun - bool(steps), steps),
            Part(state, store.add(stable_names.dumps(extras)), files, shards),
            model,
            cell.controls.controls_taken,
            is_last,
            Counts(reporter.moment, dict(points), cell.controls.changes, reporter.position),
            self._export(store, writer) if is_stored and cell.order.rank == 0 else [],
            writer.elsewhere(model, store),
        )

    def _export(self, store: BlobStore, writer: ShardWriter) -> list[File]:
        """Each file's name is what follows the epoch in the stored one's."""
        framework, files = self._cell.checkpoint_state, []
        assert framework
        for index, model in enumerate(models := framework.models_in(self._model)):
            name = "" if len(models) == 1 else f"-{self._snapshotter.name_of(model) or index}"
            if sharded := writer.export(model, store):
                files.append(File(name + sharded.path, sharded.content))
                continue
            try:
                path = framework.export(model, store.folder / "weights")
            except OSError:
                raise
            except Exception as error:
                why = f"Its checkpoints are stored without a file of weights: {error!r}"
                self._cell.reporter.outbox.notice(f"A model could not be saved. {why}")
                continue
            if path:
                files.append(File(name + "".join(path.suffixes), store.take_file(path)))
        return files

    def _pack_model(self, store: BlobStore, writer: ShardWriter) -> Parcel | None:
        assert self._cell.checkpoint_state
        try:
            model = self._cell.checkpoint_state.for_the_user(self._model)
            with writer.whole(model):
                return pack_alone(model, self._cell.namespace, store.add)
        except OSError:
            raise
        except Exception:
            # The run can still recover. Why the model cannot travel is said at the cell's end.
            return None

    def _report_failure(self, error: Exception, is_last: bool) -> None:
        cell, reason = self._cell, repr(error)
        shutil.rmtree(checkpoint_folder(cell.workspace.scratch, cell.saves), ignore_errors=True)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            reason = f"the disk of {socket.gethostname()} is full. {DISK_ADVICE}"
        text = f"A checkpoint could not be written. Training goes on without it: {reason}"
        cell.reporter.outbox.add(Notice(text), from_any_rank=True)
        if is_last:
            outcome = Outcome(failure=Failure("", f"It could not save a checkpoint: {reason}"))
            cell.channel.send(Finished(cell.order.spec.id, outcome, blame="loss"))


def _users_frames() -> list[FrameType]:
    """Outermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_the_users(frame.f_code.co_filename):
            frames.insert(0, frame)
        frame = frame.f_back
    return frames
