"""A scheduler's side of one run, played by hand, so that a writer can be tested on any disk."""

import random
import uuid
from collections import deque

from nbcluster.protocol.blobs import blob_of
from nbcluster.protocol.checkpoint import Checkpoint, Part, Position, Snapshot
from nbcluster.protocol.events import Ended, Progress, Scalars, State, StateChanged
from nbcluster.protocol.history import Counts, Moment
from nbcluster.protocol.spec import File, Limits, Outcome, Parcel, RunSpec, Storage
from nbcluster.store.folder import folder_at
from nbcluster.store.reading import Stored
from nbcluster.store.record import own_folder
from nbcluster.store.writer import RunWriter
from tests.support import PATIENCE

LOSS = "validation/epoch_loss"
WEIGHT_BYTES = 10_000


def weights_at(epoch):
    return random.Random(epoch).randbytes(WEIGHT_BYTES)


class Played:
    def __init__(self, logdir, keep=10**9, *, origin=None, storage=None):
        self._blobs, self._events, self._checkpoints = {}, [], deque()
        self.said, self.epoch = [], origin.counts.moment.epochs if origin else 0
        self._latest = None
        run = uuid.uuid4().hex
        storage = storage or Storage(run, f"{logdir}/{own_folder(run)}", keep)
        self.spec = RunSpec(
            *(run, "played", "user", "kernel", "fit()", "<cell>", Parcel(self._add(b""), [])),
            *([], [], [], [], None, "auto", 7, Limits(1, 1, 1)),
            storage=storage,
            origin=origin,
        )
        self.writer = RunWriter(self.spec, self, self.said.append)

    def train(self, *losses):
        self._events.append(StateChanged(State.RUNNING))
        for loss in losses:
            self._events.append(Scalars({LOSS: [(self.epoch, loss, 0.0)]}, {}, {LOSS: self.epoch}))
            self.epoch += 1
            self._events.append(Progress(self.epoch, self.epoch, 100))
            state = Parcel(self._add(weights_at(self.epoch)), [self._add(b"a frozen layer")])
            snapshot = Snapshot(Position(0, self.epoch), [Part(state, self._add(b"extras"), [])])
            counts = Counts(Moment(self.epoch, 0, 1), {LOSS: self.epoch}, 0, (self.epoch, 0))
            weights = [File(".pt", self._add(b"pt" + weights_at(self.epoch)))]
            self._checkpoints.append(Checkpoint([snapshot], state, 0, 2, counts, weights))
            assert self.writer.flush(PATIENCE)
        return self

    def end(self, state=State.FINISHED):
        self._events.append(Ended(state, Outcome()))
        assert self.writer.flush(PATIENCE, close=True)
        return self.stored()

    def stored(self):
        return Stored.open(folder_at(self.spec.storage.folder))

    def _add(self, data):
        self._blobs[blob := blob_of(data)] = data
        return blob

    def events(self, since):
        added = self._events[since:]
        return since + len(added), added

    def next_checkpoint(self, *, or_latest):
        if not self._checkpoints:
            return self._latest if or_latest else None
        self._latest = self._checkpoints.popleft()
        return self._latest

    def read(self, spans):
        return b"".join(self._blobs[s.blob][s.offset : s.offset + s.length] for s in spans)


def whole_epochs(stored):
    """Those that have a checkpoint. Each is read, and compared with what was saved."""
    for entry in stored.record.checkpoints:
        checkpoint, epoch = stored.checkpoint(entry), entry.moment.epochs
        with stored.copy_of(checkpoint.blobs, None) as copies:
            assert copies.open(checkpoint.model.stream) == weights_at(epoch)
        for name in entry.weights:
            assert stored.folder.read(f"weights/{name}") == b"pt" + weights_at(epoch)
    return [entry.moment.epochs for entry in stored.record.checkpoints]


def losses(stored):
    return [value for line in stored.lines() for _, value, _ in line.points[LOSS]]
