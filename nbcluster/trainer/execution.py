"""Running one cell, from its inputs to its outcome."""

import gc
import os
import signal
import threading
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil

from nbcluster import incell
from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.events import Notice, State, StateChanged
from nbcluster.protocol.orders import Blame, Execute, Finished, Signalled
from nbcluster.protocol.spec import Failure, Framework, Outcome, Parcel, keras_backend_of
from nbcluster.shipping import random_state, remote_values
from nbcluster.shipping.changes import ChangeWatch
from nbcluster.shipping.functions import register_source
from nbcluster.shipping.inputs import open_inputs
from nbcluster.shipping.results import LAST_EXPRESSION, ResultPacker, assigned_names
from nbcluster.trainer import backends
from nbcluster.trainer.backend import Backend, Cell, Gang
from nbcluster.trainer.checkpoint.policy import CheckpointPolicy
from nbcluster.trainer.checkpoint.saved_loops import Checkpoints
from nbcluster.trainer.core import gpus, tracebacks
from nbcluster.trainer.core.capture import CapturedStream
from nbcluster.trainer.core.channel import Channel, Inbox
from nbcluster.trainer.core.controls import Controls
from nbcluster.trainer.core.file_sharing import FileSharing
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.packages import Packages
from nbcluster.trainer.core.reporting import Reporter
from nbcluster.trainer.core.shell import Shell
from nbcluster.trainer.core.variables import AppliedVariables
from nbcluster.trainer.core.workspace import Workspace
from nbcluster.trainer.debugging import Debugging
from nbcluster.trainer.own_epochs import own_epochs
from nbcluster.trainer.stalls import StallWatch

# TensorFlow keeps every call stack that has made an op, for good: 1 MB or so for each cell.
MOST_CELLS = 100


class Executor:
    def __init__(
        self,
        channel: Channel,
        blobs: BlobStore,
        shell: Shell,
        streams: Sequence[CapturedStream],
        backend: Backend,
        framework: Framework,
    ) -> None:
        self._channel, self._blobs, self._shell = channel, blobs, shell
        self._streams, self._backend, self._framework = streams, backend, framework
        self._packages, self._variables = Packages(channel, Path.cwd()), AppliedVariables()
        self._workspace = Workspace(Path.cwd(), blobs)
        self._debugging = Debugging(channel, self._workspace)
        for stream in streams:
            stream.follow(Path.cwd())
        self._gang: Gang | None = None
        random_state.watch()
        self._remote_values: dict[tuple[str, str], object] = {}
        # Until then, the workspace still holds an earlier cell's files.
        self._has_entered = self._was_stopped = False
        self._cells = 0
        remote_values.store = self._remote_values
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    def execute(self, order: Execute, inbox: Inbox) -> None:
        outbox = Outbox(self._channel, order)
        self._has_entered = self._was_stopped = False
        self._channel.on_abort = lambda: self._salvage(order)
        signal.signal(signal.SIGTERM, lambda *_: self._report_sigterm(order))
        values, failure, is_echo = None, None, False
        try:
            values = self._run(order, inbox, outbox)
        except BaseException as error:
            failure = tracebacks.describe(
                error, self._workspace.folder, self._packages.advice(error)
            )
            if not (is_echo := self._backend.is_echo(error)):
                self._debugging.keep_frames(order.spec.id, error, self._gang)
        self._backend.context.running = None
        self._packages.end()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._channel.on_abort = lambda: None
        outbox.close()
        for stream in self._streams:
            stream.detach_outbox()
        files = []
        try:
            files = self._workspace.changes() if order.rank == 0 and self._has_entered else []
        except OSError as error:
            values, failure = None, failure or tracebacks.describe(error, self._workspace.folder)
        outcome = Outcome(values, files, failure, self._was_stopped)
        tally = None if is_echo or not self._gang else self._gang.tally()
        self._cells += 1
        is_worn = order.rank == 0 and self._cells >= MOST_CELLS and not self._remote_values
        blame: Blame = "echo" if is_echo else "cell"
        finished = Finished(order.spec.id, outcome, tally, blame, is_worn=is_worn)
        self._debugging.finish(finished)
        self._shell.reset()
        gc.collect()

    def _salvage(self, order: Execute) -> None:
        """Another rank has failed, and the cell is stuck. A file that is open may be half done."""
        open_files = {file.path for file in psutil.Process().open_files()}
        files = self._workspace.changes(skip=open_files) if self._has_entered else []
        outcome = Outcome(files=files, failure=Failure("", "The run was aborted."))
        self._channel.send(Finished(order.spec.id, outcome, blame="echo"))

    def _report_sigterm(self, order: Execute) -> None:
        """The run then saves a checkpoint. In a thread, since this one may be sending."""
        threading.Thread(target=self._channel.send, args=[Signalled(order.spec.id)]).start()

    def _new_cell(self, order: Execute, inbox: Inbox, outbox: Outbox, gang: Gang) -> Cell:
        backend, policy = self._backend, CheckpointPolicy(order.spec.limits)
        self._channel.on_stored = policy.note_stored
        reporter = Reporter(outbox, gang.device_names())
        controls = Controls(
            inbox,
            gang.broadcast,
            reporter,
            policy.is_due,
            leads=order.rank == 0,
            step=order.spec.step,
            script=order.spec.origin.script if order.spec.origin else [],
        )
        checkpoints = Checkpoints(
            *(order, self._channel, self._blobs, self._workspace, self._shell.namespace),
            *(backend.checkpoint_state, controls, reporter, policy),
        )
        files = FileSharing(gang, order.rank, len(order.peers), self._workspace)
        backend.context.running = cell = Cell(order, outbox, reporter, controls, checkpoints, files)
        epochs = partial(own_epochs, backend, cell)
        incell.membership = incell.Membership(order.rank, len(order.peers), epochs)
        return cell

    def _run(self, order: Execute, inbox: Inbox, outbox: Outbox) -> Parcel | None:
        spec, namespace = order.spec, self._shell.namespace
        self._blobs.in_use = set(order.all_blobs)
        self._variables.apply(order.variables)
        gpus.claim(order)
        if self._framework == "none" != spec.framework:
            # It has been kept for its remote values.
            self._backend, self._framework = backends.load(spec.framework), spec.framework
            self._gang = None
        os.environ["KERAS_BACKEND"] = keras_backend_of(self._framework) or spec.keras_backend
        self._gang = gang = self._gang or self._backend.join(order)
        if waste := gpus.unused(order, gang.device_names()):
            outbox.add(Notice(waste), from_any_rank=True)
        for stream in self._streams:
            stream.attach(outbox)
        for key in self._remote_values.keys() - set(spec.kept):
            del self._remote_values[key]
        self._packages.begin(order, lambda text: outbox.add(Notice(text), from_any_rank=True))
        self._workspace.enter(spec)
        self._has_entered = True
        register_source(spec.filename, spec.source)

        cell = self._new_cell(order, inbox, outbox, gang)
        with self._backend.scope(cell), warnings.catch_warnings():
            prompts = self._debugging.prompts(cell, gang)
            outbox.pollers.append(StallWatch(self._channel, gang, order, self._workspace, prompts))
            if not cell.controls.is_catching_up:
                outbox.add(StateChanged(State.RUNNING))
            by_the_run = random_state.capture()
            anchors = open_inputs(
                spec.inputs, self._blobs.open, namespace, namespace, takes_random_state=True
            )
            before = random_state.capture()
            inputs = cell.checkpoints.inputs = dict(namespace)
            watch = (
                ChangeWatch(anchors, namespace, self._remote_values.values())
                if order.rank == 0
                else None
            )
            share = partial(cell.files.share, "the end of a statement that writes files")
            with prompts.open():
                last = self._shell.run(spec.source, spec.filename, outbox, share)
            moved = random_state.moved(by_the_run, before, spec.seed)
        self._backend.context.running = None
        cell.checkpoints.check_reach(has_ended=True)
        self._was_stopped = cell.controls.stopped
        cell.controls.refuse_leftovers()
        cell.reporter.advise(len(order.peers), spec.sync_every)

        parcel = None
        with cell.checkpoints.shards.returning(inputs, namespace) as staying:
            # In the notebook, such an input's name is bound anew.
            inputs = {name: value for name, value in inputs.items() if name not in staying}
            assigned = assigned_names(inputs, namespace)
            if watch:
                if last is not None and spec.in_place:
                    namespace[LAST_EXPRESSION] = last
                folder = self._workspace.folder
                packer = ResultPacker(
                    spec, order.workers, inputs, namespace, watch, folder, moved, staying
                )
                for notice in packer.notices:
                    outbox.notice(notice)
                parcel = packer.seal(self._blobs.add)
                assigned = {
                    name: assigned[name] for name in packer.remote_values.keys() & assigned.keys()
                }
        # Other ranks learn which of these are wanted only from the next run.
        self._remote_values.update({(spec.id, name): value for name, value in assigned.items()})
        return parcel
