"""Sending all that a cell needs to the scheduler, and saying what its run is to do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil
from distributed.system import MEMORY_LIMIT

from nbcluster import settings
from nbcluster.client import in_use
from nbcluster.client.connect import gpu_memory
from nbcluster.client.connect.connection import Connection
from nbcluster.client.options import SEEDS, RunOptions
from nbcluster.client.submit import frameworks, refusals
from nbcluster.client.submit.packages import PackageSender
from nbcluster.client.submit.parsing import parse_cell
from nbcluster.client.submit.shipment import Shipment
from nbcluster.cluster.transfer import OnProgress
from nbcluster.protocol.errors import ClusterError, too_few_workers
from nbcluster.protocol.spec import Framework, Limits, Needs, RunSpec, blobs_of
from nbcluster.shipping import random_state, stable_names


@dataclass
class Cell:
    source: str
    namespace: Mapping[str, Any]
    options: RunOptions
    generators: random_state.State | None
    # Its run goes on from a checkpoint.
    resumes: bool = False
    # A sweep has one for all of its trials.
    shipment: Shipment | None = None
    # That of the run which it goes on from.
    framework: Framework | None = None


class CellSender:
    def __init__(self, connection: Connection, user: str, notebook: str) -> None:
        self._connection, self._user, self._notebook = connection, user, notebook
        self.packages = PackageSender(connection)

    def workers_for(self, options: RunOptions) -> list[str]:
        """All that are present, if they are enough."""
        present = [worker.address for worker in self._connection.workers()]
        wanted = _workers(options)
        if (fewest := wanted[0] if wanted else 1) > len(present):
            raise ClusterError(too_few_workers(fewest, len(present)))
        return present

    def send(
        self, run: str, name: str, cell: Cell, present: list[str], on_progress: OnProgress | None
    ) -> tuple[RunSpec, Shipment]:
        options, filename = cell.options, f"<cell {run[:8]}>"
        python, tree = parse_cell(cell.source, filename)
        shipment = cell.shipment or Shipment(
            *(tree, cell.namespace, options.input, options.upload),
            *(settings.size("ship.limit"), cell.generators),
            resumes=cell.resumes,
        )
        in_use.adopt_backend(cell.source)
        if cell.framework:
            framework = frameworks.going_on_in(cell.framework, shipment, options)
        else:
            framework = frameworks.framework_for(shipment, options)
        refusals.refuse_flags(framework, options)
        refusals.refuse_layouts(framework, shipment)
        gpu_memory.give_back()
        packages = shipment.packages_under(framework)
        needs = self.packages.send_ahead(packages, shipment.editables, present, on_progress)
        self.send_inputs(shipment, on_progress)
        spec = RunSpec(
            id=run,
            name=name,
            user=self._user,
            kernel=self._connection.kernel,
            source=python,
            filename=filename,
            inputs=shipment.parcel,
            files=shipment.files,
            import_paths=shipment.import_paths,
            kept=[],
            outputs=list(options.output),
            workers=(1, 1) if framework == "tpu" else _workers(options),
            strategy=options.strategy,
            seed=random_state.draw_seed(SEEDS) if options.seed is None else options.seed,
            limits=limits(),
            framework=framework,
            max_restarts=options.max_restarts,
            cpu_devices=settings.count("cpu-devices"),
            step=options.step,
            sync_every=options.sync_every,
            compress=options.compress,
            sync_batchnorm=options.sync_batchnorm,
            balance=options.balance,
            outer_optimizer=options.outer_optimizer,
            notebook=self._notebook,
            needs=needs,
            generators=stable_names.dumps(cell.generators) if cell.generators else b"",
            input_names=sorted(shipment.sent),
            uploads=list(options.upload),
            keras_backend=in_use.keras_backend(),
        )
        return spec, shipment

    def send_inputs(self, shipment: Shipment, on_progress: OnProgress | None = None) -> None:
        blobs = blobs_of(shipment.parcel, shipment.files)
        self._connection.upload(blobs, shipment.read, on_progress)

    def send_packages_again(self, spec: RunSpec, present: list[str]) -> Needs | None:
        needs = spec.needs
        return needs and self.packages.send_ahead(needs.packages, needs.with_files, present, None)


def generators_of(spec: RunSpec) -> random_state.State | None:
    return stable_names.loads(spec.generators) if spec.generators else None


def _workers(options: RunOptions) -> tuple[int, int] | None:
    return (1, 1) if options.strategy == "mirrored" else options.workers


def limits() -> Limits:
    return Limits(
        return_bytes=settings.size("ship.return-limit"),
        output_characters=settings.size("output.keep"),
        start_seconds=settings.seconds("start-timeout"),
        stall_seconds=settings.seconds("stall-timeout"),
        prompt_seconds=settings.seconds("prompt-timeout"),
        wait_seconds=settings.seconds("recovery.wait"),
        replay_seconds=settings.seconds("recovery.replay"),
        checkpoint_seconds=settings.seconds("checkpoint.interval"),
        checkpoint_share=settings.share("checkpoint.share"),
        checkpoint_bytes=settings.size("checkpoint.limit"),
        model_bytes=_room_for_models(),
    )


def _room_for_models() -> int:
    """A model's pieces lie beside it as it is built, and it must be able to go out again."""
    # Dask's figure heeds a container's limit.
    free = min(psutil.virtual_memory().available, MEMORY_LIMIT - psutil.Process().memory_info().rss)
    return max(0, min(settings.size("ship.limit"), int(free) // 2))
