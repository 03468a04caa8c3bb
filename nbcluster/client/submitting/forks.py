"""A fork: a new run of a stored run's cell, which shares its first epochs."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nbcluster.client import options
from nbcluster.client.filenames import folder_name
from nbcluster.client.flags import whole_number
from nbcluster.client.in_use import keras_backend
from nbcluster.client.run.tracker import Host, RunTracker
from nbcluster.client.stored import origins
from nbcluster.client.submit import logdirs
from nbcluster.client.submit.cells import Cell, generators_of, limits
from nbcluster.client.submitting.submitter import Submitter
from nbcluster.protocol.controls import Set
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import RunSpec, blobs_of
from nbcluster.store.folder import LocalFolder
from nbcluster.store.reading import Stored

_LONGEST_STEM = 80


@dataclass
class Fork:
    epoch: int
    name: str | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    in_place: bool = False

    def __post_init__(self) -> None:
        self.epoch = whole_number("epoch", self.epoch, lowest=0)
        if self.name is not None:
            self.name = options.run_name("name", self.name)
        if self.epochs is not None:
            self.epochs = whole_number("epochs", self.epochs)
        if self.learning_rate is not None:
            self.learning_rate = options.learning_rate(self.learning_rate)

    def submit(
        self, submitter: Submitter, host: Host, parent: Stored, namespace: dict[str, Any]
    ) -> RunTracker:
        submitter.make_ready()
        connection, earlier = submitter.connection, parent.spec()
        workers = connection.workers()
        present = [worker.address for worker in workers]
        name = self.name or _unused_name(parent.record.name, submitter.names_in_use())
        has_inputs = connection.holds(blobs_of(earlier.inputs, earlier.files))
        are_first = has_inputs and (earlier.origin is None or earlier.origin.has_first_inputs)
        wanted, sender = Set(self.epochs, self.learning_rate), origins.Sender(connection)
        start = origins.to_fork(parent, self.epoch, wanted, sender, has_inputs=are_first)

        run, size = uuid.uuid4().hex, _size(parent, earlier, start, len(present))
        if has_inputs:
            needs = submitter.cells.send_packages_again(earlier, present)
            spec = replace(earlier, id=run, name=name, needs=needs, limits=limits())
            spec = replace(spec, keras_backend=keras_backend())
        else:
            cell = _from_the_notebook(earlier, namespace)
            spec, _ = submitter.cells.send(run, name, cell, present, None)
        logdir, place = _places(parent, name, submitter.logdirs())
        spec = replace(
            submitter.placed(spec, logdir, namespace),
            workers=(size, size),
            step=False,
            can_prompt=self.in_place,
            sweep=None,
            origin=start.origin,
            storage=submitter.places.new(run, place, at_once=True),
        )
        files = origins.store_fork(start, spec) if spec.storage else None

        def track() -> RunTracker:
            given = host, spec, Path.cwd(), logdir, namespace, None
            return RunTracker(*given, in_place=self.in_place, history=start.history)

        free = sum(worker.run is None for worker in workers)
        is_holding = any(w.run == parent.record.name and w.user == spec.user for w in workers)
        waits = [_waits_for(parent.record.name)] if free < size and is_holding else []
        try:
            return submitter.start(spec, start, track, waits)
        except ClusterError:
            if files:
                files.remove_all()
            raise


def _size(parent: Stored, spec: RunSpec, start: origins.Start, present: int) -> int:
    """As many workers as the parent had at that point, if the cluster has them."""
    had = parent.record.workers or 1
    if start.checkpoint and spec.framework != "torch":
        had = len(start.checkpoint.snapshots[-1].parts)
    if 0 < present < had:
        start.notices.append(
            f"{spec.name} had {had} workers, and the fork has only {present}. Dropout, batch "
            "normalization and PyTorch's batch size depend on their number."
        )
    return max(1, min(had, present))


def _waits_for(parent: str) -> str:
    return (
        f"The fork needs workers that {parent} holds. It starts when {parent} has ended or is "
        "paused (in your own loop, between epochs), or when more workers join."
    )


def _from_the_notebook(earlier: RunSpec, namespace: dict[str, Any]) -> Cell:
    if missing := [f"`{name}`" for name in earlier.input_names if name not in namespace]:
        raise ClusterError(
            f"The cell of {earlier.name} uses {', '.join(missing)}, which this notebook does not "
            "have. Run the cells before it, and fork again."
        )
    flags = options.RunOptions(
        seed=earlier.seed,
        strategy=earlier.strategy,
        output=earlier.outputs,
        input=earlier.input_names,
        upload=earlier.uploads,
        max_restarts=earlier.max_restarts,
        sync_every=earlier.sync_every,
        compress=earlier.compress,
        sync_batchnorm=earlier.sync_batchnorm,
        balance=earlier.balance,
        outer_optimizer=earlier.outer_optimizer,
    )
    return Cell(
        earlier.source,
        namespace,
        flags,
        generators_of(earlier),
        resumes=True,
        framework=earlier.framework,
    )


def _unused_name(parent: str, taken: set[str]) -> str:
    def names() -> Iterator[str]:
        yield (stem := f"{parent[:_LONGEST_STEM]}-fork")
        yield from (f"{stem}-{number}" for number in count(2))

    free = (name for name in names() if name not in taken)
    return next(name for name in free if not (logdirs.LOG_ROOT / folder_name(name)).exists())


def _places(parent: Stored, name: str, taken: set[Path]) -> tuple[Path, Path | str]:
    """For its event files, and to store it in: inside the folder of a parent that had --logdir."""
    default = logdirs.for_run(name, options.RunOptions(), taken)
    if not isinstance(parent.folder, LocalFolder):
        return default, f"{parent.folder.place.rpartition('/')[0]}/{folder_name(name)}"
    logs = parent.folder.path.parent
    own = default if logs.is_relative_to(default.parent) else logdirs.unused(logs, name, taken)
    return own, own
