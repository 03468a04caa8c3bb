"""Running one cell, from its inputs to its outcome."""

import contextlib
import gc
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import psutil

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.events import State, StateChanged
from nbcluster.protocol.frames import NATIVE_LOGS
from nbcluster.protocol.orders import Execute, Finished, Waiting
from nbcluster.protocol.spec import Failure, Outcome, Parcel
from nbcluster.shipping import kept
from nbcluster.shipping.changes import ChangeWatch
from nbcluster.shipping.functions import register_source
from nbcluster.shipping.inputs import open_inputs
from nbcluster.shipping.results import LAST_EXPRESSION, ResultPacker, assigned_names
from nbcluster.trainer import tf, tracebacks
from nbcluster.trainer.capture import CapturedStream
from nbcluster.trainer.channel import Channel, Inbox
from nbcluster.trainer.outbox import Outbox
from nbcluster.trainer.shell import Shell
from nbcluster.trainer.workspace import Workspace

# How long a rank stays at one collective before it tells the scheduler which.
STALL_SECONDS = 1.0


class Executor:
    def __init__(self, channel: Channel, blobs: BlobStore, scratch: Path) -> None:
        self._channel = channel
        self._blobs = blobs
        self._shell = Shell()
        self._workspace = Workspace(scratch, blobs)
        self._streams = (
            CapturedStream("stdout", 1, scratch / NATIVE_LOGS["stdout"]),
            CapturedStream("stderr", 2, scratch / NATIVE_LOGS["stderr"]),
        )
        sys.stdout, sys.stderr = self._streams
        self._runtime = tf.Runtime()
        self._kept: dict[tuple[str, str], object] = {}
        # Until then, the workspace still holds an earlier cell's files.
        self._has_entered = False
        kept.store = self._kept
        # TensorFlow's own objects need not be looked at again by every collection.
        gc.freeze()

    def execute(self, order: Execute, inbox: Inbox) -> None:
        outbox = Outbox(self._channel, order)
        self._has_entered = False
        self._channel.on_abort = lambda: self._salvage(order)
        values, failure, collateral = None, None, False
        try:
            values = self._run(order, inbox, outbox)
        except BaseException as error:
            failure = tracebacks.describe(error, self._workspace.folder)
            collateral = tf.is_collateral(error)
        self._channel.on_abort = lambda: None
        outbox.close()
        for stream in self._streams:
            stream.detach_outbox()
        files = self._workspace.changes() if order.rank == 0 and self._has_entered else []
        outcome = Outcome(values, files, failure, self._runtime.stopped)
        tally = None if collateral else self._runtime.tally()
        self._channel.send(Finished(order.spec.id, outcome, tally, collateral))
        self._shell.reset()
        gc.collect()

    def _salvage(self, order: Execute) -> None:
        """Another rank has failed, and the cell is stuck. A file that is open may be half done."""
        open_files = {file.path for file in psutil.Process().open_files()}
        files = self._workspace.changes(skip=open_files) if self._has_entered else []
        outcome = Outcome(files=files, failure=Failure("", "The run was aborted."))
        self._channel.send(Finished(order.spec.id, outcome, collateral=True))

    def _run(self, order: Execute, inbox: Inbox, outbox: Outbox) -> Parcel | None:
        spec, namespace = order.spec, self._shell.namespace
        self._runtime.join(order)
        for stream in self._streams:
            stream.attach(outbox)
        for key in self._kept.keys() - set(spec.kept):
            del self._kept[key]
        self._workspace.enter(spec)
        self._has_entered = True
        register_source(spec.filename, spec.source)

        with self._runtime.cell(order, inbox, outbox), warnings.catch_warnings():
            outbox.pollers.append(_StallWatch(self._channel, self._runtime, order, self._workspace))
            outbox.add(StateChanged(State.RUNNING))
            anchors = open_inputs(spec.inputs, self._blobs.open, namespace)
            inputs = dict(namespace)
            watch = (
                ChangeWatch(anchors, namespace, self._kept.values()) if order.rank == 0 else None
            )
            last = self._shell.run(spec.source, spec.filename, outbox)

        assigned = assigned_names(inputs, namespace)
        parcel = None
        if watch:
            if last is not None and spec.in_place:
                namespace[LAST_EXPRESSION] = last
            packer = ResultPacker(spec, inputs, namespace, watch, self._workspace.folder)
            for notice in packer.notices:
                outbox.notice(notice)
            parcel = packer.seal(self._blobs.add)
            assigned = {name: assigned[name] for name in packer.kept.keys() & assigned.keys()}
        # Other ranks learn which of these are wanted only from the next run.
        self._kept.update({(spec.id, name): value for name, value in assigned.items()})
        return parcel


class _StallWatch:
    """Lets the scheduler see that ranks are in different collectives, which would hang."""

    def __init__(
        self, channel: Channel, runtime: tf.Runtime, order: Execute, workspace: Workspace
    ) -> None:
        self._channel, self._runtime, self._run = channel, runtime, order.spec.id
        self._folder = workspace.folder
        self._reported = self._seen = runtime.last_collective()
        self._looked = time.monotonic()

    def __call__(self) -> None:
        if time.monotonic() - self._looked < STALL_SECONDS:
            return
        self._looked = time.monotonic()
        before, self._seen = self._seen, self._runtime.last_collective()
        if self._seen == before != self._reported:
            self._reported = self._seen
            frames = traceback.extract_stack(
                sys._current_frames()[threading.main_thread().ident or 0]
            )
            where = tracebacks.format_frames(frames, self._folder, with_library=False)
            with contextlib.suppress(OSError):
                self._channel.send(Waiting(self._run, *self._seen, where))
