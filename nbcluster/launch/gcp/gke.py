"""Kubernetes, with Google's labels and taints to choose the machines."""

from dataclasses import dataclass

from nbcluster.cluster.worker.devices import TPU_HOSTS_VARIABLE
from nbcluster.launch.gcp.machines import GoogleMachines, describe, with_chips
from nbcluster.launch.kubernetes.launcher import GPU, Kubernetes
from nbcluster.launch.kubernetes.manifests import Placement
from nbcluster.protocol.errors import ClusterError

TPU = "google.com/tpu"
_GOOGLE = "cloud.google.com"


@dataclass(kw_only=True)
class Gke(GoogleMachines, Kubernetes):
    """Run Pods on Google Kubernetes Engine. A worker has all of its machine's accelerators."""

    service = "gke"

    def __post_init__(self) -> None:
        self.check_machines()
        if (machine := self.machine) and self.gpus not in (None, machine.gpus):
            fix = "Leave --gpus out"
            if self.gpus and not machine.topology:
                fix += f", or use --machine-type {describe(with_chips(machine, self.gpus))}"
            raise ClusterError(f"--gpus {self.gpus} does not fit {describe(machine)}. {fix}.")
        super().__post_init__()

    def scale(self, workers: int) -> None:
        if self.topology and workers != self.workers:
            raise ClusterError(
                f"A TPU slice cannot be resized, and this one is {self.topology}. `%cluster "
                f"disconnect`, then start again with -n {workers}."
            )
        super().scale(workers)

    def placement(self) -> Placement:
        placement = super().placement()
        labels: dict[str, str | None] = {}
        if machine := self.machine:
            placement.labels["node.kubernetes.io/instance-type"] = machine.instance_type
        if machine and machine.chips:
            resource = TPU if machine.topology else GPU
            placement.requests[resource] = placement.limits[resource] = str(machine.chips)
            placement.tolerated = [resource]
            selector = "gke-tpu-accelerator" if machine.topology else "gke-accelerator"
            labels = {selector: machine.gke_accelerator, "gke-tpu-topology": self.topology}
        if self.topology:
            placement.variables[TPU_HOSTS_VARIABLE] = str(self.workers)
            # A slice of several hosts is one node pool, and another pool may have the same labels.
            placement.together = f"{_GOOGLE}/gke-nodepool" if self.workers > 1 else None
        if self.spot:
            labels["gke-spot"] = "true"
            placement.tolerated.append(f"{_GOOGLE}/gke-spot")
        if self.flex_start:
            labels["gke-flex-start"] = "true"
            placement.tolerated += [f"{_GOOGLE}/gke-flex-start", f"{_GOOGLE}/gke-queued"]
        if self.reservation:
            labels["reservation-name"] = self.reservation.name
            labels["reservation-affinity"] = "specific"
            labels["reservation-project"] = self.reservation.project
            placement.tolerated.append(f"{_GOOGLE}/reservation-name")
        placement.labels |= {f"{_GOOGLE}/{key}": value for key, value in labels.items() if value}
        return placement
