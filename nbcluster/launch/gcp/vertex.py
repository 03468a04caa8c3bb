"""Workers as the replicas of a Vertex AI custom job, with the scheduler next to the notebook.

A job does not tell its replicas' addresses, so they dial out, over a private network.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml

from nbcluster.client.flags import flag, matching, port_number, text
from nbcluster.cluster.worker.devices import TPU_HOSTS_VARIABLE
from nbcluster.launch.bare import commands
from nbcluster.launch.bare.bundle import Bundle
from nbcluster.launch.gcp import vertex_jobs
from nbcluster.launch.gcp.machines import LONGEST_FLEX_START, GoogleMachines, Machine
from nbcluster.launch.launcher import UnreachableError, image_flag
from nbcluster.launch.node import container
from nbcluster.protocol.errors import ClusterError

# The job's own timeout is this much later than the scheduler's, which stops more gently.
SPARE_SECONDS = 120
JOIN_SECONDS = 120
_FLEX_START_CHIPS = ("L4", "A100", "H100", "H200", "B200")
_PROJECT = r"(?:[a-z0-9.-]+:)?[a-z][a-z0-9-]{4,28}[a-z0-9]|[0-9]+"
_REGION = r"[a-z]+-[a-z]+[0-9]+"
_NAME = r"[a-z](?:[a-z0-9-]{0,61}[a-z0-9])?"
_ATTACHMENT = rf"projects/(?:{_PROJECT})/regions/({_REGION})/networkAttachments/{_NAME}"


def _region(name: str, value: Any) -> str:
    typed = text(name, value).lower()
    if zone := re.fullmatch(rf"({_REGION})-[a-z]", typed):
        raise ClusterError(f"{name} {typed} is a zone. Its region is {zone[1]}.")
    return matching(_REGION, "like us-central1")(name, typed)


def _network(name: str, value: Any) -> str:
    path = re.sub(r"^https://\S+?/(?=projects/)", "", text(name, value))
    network = rf"(?:projects/(?:{_PROJECT})/global/networks/)?{_NAME}"
    what = "a network's name or path, or a network attachment's path"
    return matching(f"{network}|{_ATTACHMENT}", what)(name, path)


_project = matching(_PROJECT, "a project's ID or number, not its display name")
_zone = matching(rf"{_REGION}-[a-z]", "like us-central1-a")
_email = matching(r"[\w.+-]+@[\w.-]+", "an email address")


@dataclass(kw_only=True)
class Vertex(GoogleMachines):
    """Run workers as a Vertex AI custom job. The notebook must run in --network."""

    extra = "vertex"
    library = "google.cloud.aiplatform_v1"
    service = "vertex"

    machine_type: str = flag("such as g2-standard-8", "TYPE", text, default="n1-standard-4")
    project: str = flag("the project's ID", "ID", _project, required=True)
    region: str = flag("where the job runs, such as us-central1", "NAME", _region, required=True)
    image: str = image_flag()
    network: str = flag(
        "this machine's VPC network, peered with Vertex AI, or a network attachment in it",
        "NAME",
        _network,
        required=True,
    )
    zone: str | None = flag("the zone of --reservation", "NAME", _zone)
    service_account: str | None = flag("the workers' identity", "EMAIL", _email)
    interface: str | None = flag("where the scheduler listens; default: the main one", "NAME", text)
    scheduler_port: int | None = flag("default: any free port", "PORT", port_number)

    def __post_init__(self) -> None:
        self.check_machines()
        self._check_flex_start()
        self._check_network()
        self._check_zone()
        self._name, self._mark = self.folder.name, self.folder.path / "job-may-be-live"
        self._job: vertex_jobs.Job | None = None

    def dry_run(self) -> str:
        network = self._network_path(lambda project: f"(the number of {project})")
        job = self._describe("tls://SCHEDULER", container.HIDDEN, commands.SHOWN, network)
        return (
            "# A scheduler starts on this machine. Then this custom job is made in "
            f"projects/{self.project}/locations/{self.region}\n"
            + yaml.safe_dump(job, sort_keys=False).rstrip()
        )

    def start(self) -> None:
        self._job = job = vertex_jobs.Job(self.project, self.region, self._name)
        network = self._network_path(job.project_number)
        self.folder.make()
        cancel = (vertex_jobs.__name__, self.project, self.region, self._name, str(self._mark))
        self._address = self.folder.start_scheduler(
            time=self.time,
            idle=self.idle,
            interface=self.interface,
            port=self.scheduler_port or 0,
            last_command=(sys.executable, "-P", "-m", *cancel),
        )
        bundle = commands.as_variables(Bundle().pack(with_source=False))
        self._mark.touch()
        try:
            job.submit(self._describe(self._address, self.folder.keys.pack(), bundle, network))
        except ClusterError as error:
            if not isinstance(error, UnreachableError):
                self._mark.unlink()
            raise

    def scale(self, workers: int) -> None:
        if workers != self.workers:
            raise ClusterError(
                f"Vertex AI cannot resize a job, and this one has {self.workers} workers. "
                f"`%cluster disconnect`, then start again with -n {workers}. A cell can use "
                "fewer with `%%cluster -n N`."
            )

    def waiting_reason(self) -> str | None:
        assert self._job
        return self._job.waiting_reason()

    def close(self) -> None:
        try:
            if self._job and self._mark.exists():
                self._job.cancel()
                self._mark.unlink(missing_ok=True)
        finally:
            if self._job:
                self._job.close()
            self.folder.close()

    @property
    def _machine(self) -> Machine:
        assert self.machine
        return self.machine

    def _check_flex_start(self) -> None:
        if self.flex_start and self._machine.chip.split()[0] not in _FLEX_START_CHIPS:
            raise ClusterError(
                f"On Vertex AI, --flex-start takes only {', '.join(_FLEX_START_CHIPS)} GPUs, not "
                f"{self._machine.chip}. Leave it out, or use --spot or --reservation NAME."
            )

    def _check_network(self) -> None:
        attachment = re.fullmatch(_ATTACHMENT, self.network)
        if attachment and attachment[1] != self.region:
            raise ClusterError(
                f"The network attachment is in {attachment[1]}, and the job must be too. Use "
                f"--region {attachment[1]}."
            )
        if not attachment and self._machine.name == "a3-megagpu-8g":
            raise ClusterError(
                "On Vertex AI, a3-megagpu-8g cannot use a peered network. Give --network "
                f"projects/{self.project}/regions/{self.region}/networkAttachments/NAME, or use "
                "the nearest type that can: a3-highgpu-8g."
            )

    def _check_zone(self) -> None:
        if not self.reservation:
            if self.zone:
                raise ClusterError("Vertex AI chooses the zone. --zone is only for --reservation.")
            return
        zone = self.reservation.zone or self.zone
        if not zone:
            raise ClusterError(
                f"Vertex AI needs the reservation's zone. Add, say, --zone {self.region}-a; "
                "`gcloud compute reservations list` shows it."
            )
        if self.zone not in (None, zone):
            raise ClusterError(f"The reservation's path says {zone}. Leave --zone out.")
        if (region := zone.rpartition("-")[0]) != self.region:
            raise ClusterError(
                f"The reservation is in {zone}, and the job must be too. Use --region {region}."
            )

    def _network_path(self, number_of: Callable[[str], str]) -> str:
        """Peering takes a project's number, and not its ID."""
        if re.fullmatch(_ATTACHMENT, self.network):
            return self.network
        parts = self.network.split("/")
        project = parts[1] if len(parts) > 1 else self.project
        number = project if project.isdigit() else number_of(project)
        return f"projects/{number}/global/networks/{parts[-1]}"

    def _describe(
        self, scheduler: str, keys: str, bundle: dict[str, str], network: str
    ) -> dict[str, Any]:
        variables = {container.KEYS_VARIABLE: keys, **bundle}
        # The first pool must have exactly one replica. A TPU slice is one, whatever its hosts.
        sizes = (1, 0 if self.topology else self.workers - 1)
        if self.topology:
            variables[TPU_HOSTS_VARIABLE] = str(self.workers)

        def pool(replicas: int) -> dict[str, Any]:
            worker = {
                "imageUri": self.image,
                "command": commands.in_container("worker", scheduler, JOIN_SECONDS),
                "env": [{"name": name, "value": value} for name, value in variables.items()],
            }
            machine = self._machine_spec()
            return {"replicaCount": replicas, "machineSpec": machine, "containerSpec": worker}

        timeout = self.time + SPARE_SECONDS
        if self.flex_start:
            timeout = min(timeout, LONGEST_FLEX_START)
        strategy = "SPOT" if self.spot else "FLEX_START" if self.flex_start else "STANDARD"
        spec: dict[str, Any] = {
            "workerPoolSpecs": [pool(size) for size in sizes if size],
            "scheduling": {"strategy": strategy, "timeout": f"{timeout}s"},
        }
        if re.fullmatch(_ATTACHMENT, network):
            spec["pscInterfaceConfig"] = {"networkAttachment": network}
        else:
            spec["network"] = network
        if self.service_account:
            spec["serviceAccount"] = self.service_account
        labels = {vertex_jobs.LABEL: self._name}
        return {"displayName": self._name, "labels": labels, "jobSpec": spec}

    def _machine_spec(self) -> dict[str, Any]:
        machine = self._machine
        spec: dict[str, Any] = {"machineType": machine.instance_type}
        if self.topology:
            spec["tpuTopology"] = self.topology
        if machine.gpus:
            spec |= {
                "acceleratorType": machine.vertex_accelerator,
                "acceleratorCount": machine.gpus,
            }
        if reserved := self.reservation:
            place = (
                f"projects/{reserved.project or self.project}/zones/{reserved.zone or self.zone}"
            )
            spec["reservationAffinity"] = {
                "reservationAffinityType": "SPECIFIC_RESERVATION",
                "key": "compute.googleapis.com/reservation-name",
                "values": [f"{place}/reservations/{reserved.name}"],
            }
        return spec
