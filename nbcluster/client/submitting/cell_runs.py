"""A cell's run: a new one, or a stored one that it resumes."""

import shlex
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from dataclasses import replace as replace_option
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nbcluster.client.options import RunOptions
from nbcluster.client.run import attaching
from nbcluster.client.run.storing import RunStoring, flush_all
from nbcluster.client.run.tracker import Host, RunTracker, TakeOutcome
from nbcluster.client.stored import finding, origins
from nbcluster.client.submit import imports, logdirs
from nbcluster.client.submit.cells import Cell, generators_of
from nbcluster.client.submit.shipment import Shipment
from nbcluster.client.submitting.submitter import Submitter
from nbcluster.cluster.transfer import OnProgress
from nbcluster.packages import environment
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import RunSpec
from nbcluster.shipping import random_state
from nbcluster.store.folder import LocalFolder, is_url
from nbcluster.store.reading import Stored
from nbcluster.store.record import STALE_SECONDS

_CATCHING_UP_SECONDS, _MOST_NAMED = 30, 5


@dataclass
class Trial:
    """What a sweep adds to each of its runs."""

    sweep: str
    shipment: Shipment
    take_outcome: TakeOutcome


@dataclass
class CellRun:
    submitter: Submitter
    host: Host
    source: str
    namespace: dict[str, Any]
    options: RunOptions
    in_place: bool
    on_progress: OnProgress | None
    trial: Trial | None

    def submit(self) -> RunTracker:
        self.submitter.make_ready()
        self.options.check_inputs(self.namespace)
        present = self.submitter.cells.workers_for(self.options)
        return self._resume(present) if self.options.resume else self._begin(present)

    def _begin(self, present: list[str]) -> RunTracker:
        submitter, options, trial, notices = self.submitter, self.options, self.trial, []
        run = uuid.uuid4().hex
        name = options.name or logdirs.next_name("run", submitter.names_in_use())
        logdir = logdirs.for_run(name, options, submitter.logdirs())
        storage = submitter.places.new(
            run,
            self._place() or logdir,
            at_once=bool(options.name or options.logdir) and not trial,
            is_trial=bool(trial),
        )
        generators = random_state.capture() if options.seed is None else None
        if holder := generators and self._holder_of(generators):
            generators = None
            notices.append(
                f"The run {holder.name} still has the notebook's seeded random generators, so this "
                "one follows a seed of its own. To choose it, seed them again or use --seed."
            )
        cell = Cell(self.source, self.namespace, options, generators)
        cell.shipment = trial.shipment if trial else None
        spec, shipment = submitter.cells.send(run, name, cell, present, self.on_progress)
        notices += [] if trial else self._mention_resume(spec)
        spec = replace(spec, storage=storage, sweep=trial.sweep if trial else None)
        return self._start(spec, shipment, logdir, None, generators, notices)

    def _resume(self, present: list[str]) -> RunTracker:
        submitter, options = self.submitter, self.options
        assert options.resume
        flush_all()
        stored = finding.meant_by_resume(options.resume, self.source, options.name, self._place())
        _check_flags(stored, options)
        self._take_what_the_scheduler_has(stored)
        record, earlier = stored.record, stored.spec()
        options = replace_option(options, seed=record.seed)
        cell = Cell(
            self.source,
            self.namespace,
            options,
            generators_of(earlier),
            resumes=True,
            framework=earlier.framework,
        )
        run, progress = uuid.uuid4().hex, self.on_progress
        spec, shipment = submitter.cells.send(run, record.name, cell, present, progress)
        start = origins.to_resume(stored, origins.Sender(submitter.connection, progress))
        storage = submitter.places.existing(record.id, stored.folder)
        spec = replace(spec, storage=storage, origin=start.origin)
        if isinstance(stored.folder, LocalFolder):
            logdir = stored.folder.path.parent
        else:
            logdir = attaching.reuse_logdir(earlier, ()) or logdirs.for_run(
                record.name, options, submitter.logdirs()
            )
        notices = [*_changed_flags(earlier, spec), *_changed_files(earlier, spec, start)]
        generators = random_state.capture() if earlier.generators else None
        return self._start(spec, shipment, logdir, start, generators, notices)

    def _start(
        self,
        spec: RunSpec,
        shipment: Shipment,
        logdir: Path,
        start: origins.Start | None,
        generators: random_state.State | None,
        notices: list[str],
    ) -> RunTracker:
        spec = self.submitter.placed(spec, logdir, self.namespace)
        spec = replace(spec, in_place=self.in_place, can_prompt=self.in_place)

        def track() -> RunTracker:
            run = RunTracker(
                *(self.host, spec, shipment.folder, logdir, self.namespace, shipment.anchors),
                take_outcome=self.trial.take_outcome if self.trial else None,
                history=start.history if start else [],
                send_inputs=lambda: self.submitter.cells.send_inputs(shipment),
            )
            run.generators, run.seedings = generators, random_state.seedings()
            return run

        if spec.needs:
            notices += imports.replaced(set(spec.needs.packages), environment.current())
        return self.submitter.start(spec, start, track, notices)

    def _place(self) -> Path | str | None:
        """The log folder that the user has named."""
        given = self.options.logdir
        return str(given) if is_url(given) else logdirs.given(self.options)

    def _holder_of(self, generators: random_state.State) -> RunTracker | None:
        """A run that has yet to bring them back advanced. Two must not draw the same numbers."""
        mark = generators, random_state.seedings()
        alike = (run for run in self.submitter.runs if (run.generators, run.seedings) == mark)
        return next((run for run in alike if not run.state.ended or run.record.has_results), None)

    def _mention_resume(self, spec: RunSpec) -> Iterator[str]:
        try:
            place = self._place()
            near = finding.in_folder(place) if place else finding.in_notebooks_folder()
        except ClusterError:
            return
        last = finding.last_of_cell(near, spec.source, self.options.name)
        if last and last.record.was_cut_short and last.record.checkpoints:
            # From now on, its name may mean this run.
            which = last.record.name
            if which == spec.name:
                which = last.folder.place.removeprefix(f"{Path.cwd()}/")
            yield (
                f"This cell's last run, {last.record.name}, was cut short, and this one starts "
                f"over. To go on {last.record.checkpoints[-1].where} instead, interrupt it and use "
                f"`%%cluster --resume {shlex.quote(which)}`."
            )

    def _take_what_the_scheduler_has(self, stored: Stored) -> None:
        """The run may have gone on after the kernel that stored it."""
        record, connection = stored.record, self.submitter.connection
        held = next((run for run in connection.summaries() if run.id == record.run), None)
        if held and not held.state.ended:
            name = shlex.quote(held.name)
            raise ClusterError(
                f"{held.name} is still {held.state} on this cluster. `%cluster attach {name}` "
                f"rejoins it, and `%cluster stop {name}` ends it."
            )
        if held:
            connection.stored(held.id, _CATCHING_UP_SECONDS)
            stored.refresh()
            latest, entries = connection.checkpoint(held.id, hold=False), stored.record.checkpoints
            lacks_one = latest and latest.counts.moment not in [each.moment for each in entries]
            spec = attaching.spec_of(connection, held.id)
            if spec.storage and (lacks_one or stored.record.state != held.state):
                here = replace(spec.storage, folder=stored.folder.place, by_scheduler=False)
                storing = RunStoring(connection, replace(spec, storage=here), lambda text: None)
                storing.begin()
                storing.flush(close=True)
                stored.refresh()
        elif record.is_live:
            raise ClusterError(
                f"{record.name} is still being stored, from {record.writer.host}: it is "
                f"{record.state} on another cluster. Stop it there. If that cluster has just "
                f"gone, try again in {STALE_SECONDS} s."
            )


def _check_flags(stored: Stored, options: RunOptions) -> None:
    record = stored.record
    if options.seed not in (None, record.seed):
        raise ClusterError(
            f"{record.name} has the seed {record.seed}, and goes on with it. Leave out --seed."
        )
    if options.name not in (None, record.name):
        raise ClusterError(
            f"{record.name} keeps its name when it is resumed. Leave out --name, or make a copy "
            "under another with `%cluster fork`."
        )


def _changed_flags(earlier: RunSpec, spec: RunSpec) -> Iterator[str]:
    for flag in ("sync_every", "outer_optimizer", "compress", "sync_batchnorm"):
        if (old := getattr(earlier, flag)) != (new := getattr(spec, flag)):
            yield (
                f"--{flag.replace('_', '-')} was {old} and is now {new}, so the weights will "
                "differ from an unbroken run's."
            )


def _changed_files(earlier: RunSpec, spec: RunSpec, start: origins.Start) -> Iterator[str]:
    """Other than code, and those that the training writes."""
    snapshots = start.checkpoint.snapshots if start.checkpoint else []
    written = {file.path for each in snapshots for part in each.parts for file in part.files}
    before = {file.path: file.content for file in earlier.files if file.path not in written}
    paths = [f.path for f in spec.files if before.get(f.path, f.content) != f.content]
    if paths := [path for path in paths if not path.endswith(".py")]:
        more = " and others" if paths[_MOST_NAMED:] else ""
        yield (
            f"Files have changed since {spec.name} was last started: "
            f"{', '.join(paths[:_MOST_NAMED])}{more}. If it trains on them, it now has other data."
        )
