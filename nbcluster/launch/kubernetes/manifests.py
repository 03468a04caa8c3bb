"""The objects of one launch on Kubernetes.

A Job owns the rest. Its Pod, the keeper, ends with the scheduler, and the Job has a deadline as
well. Either way Kubernetes itself deletes everything, with no help from notebook or operator.
The operator's `idleTimeout` stays off: it counts tasks, and would delete a cluster in training.
"""

from dataclasses import dataclass, field
from typing import Any

from nbcluster.launch.bare.commands import in_container
from nbcluster.launch.node import container

Manifest = dict[str, Any]

LAUNCH_LABEL = "app.kubernetes.io/instance"
_STAY = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


@dataclass
class Placement:
    """What a worker needs of its Node."""

    requests: dict[str, str]
    limits: dict[str, str]
    labels: dict[str, str] = field(default_factory=dict)
    tolerated: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    # A label of which all the workers' Nodes must have the same value.
    together: str | None = None


@dataclass
class Manifests:
    name: str
    image: str
    service_account: str | None

    def job(self, deadline: int) -> Manifest:
        command = in_container("keeper", self._address)
        pod = self._pod("keeper", command, {"requests": {"cpu": "50m", "memory": "256Mi"}})
        evicted = {"type": "DisruptionTarget", "status": "True"}
        spec = {
            "activeDeadlineSeconds": deadline,
            "ttlSecondsAfterFinished": 0,
            "podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [evicted]}]},
            "template": {
                "metadata": {"labels": self._labels},
                "spec": pod | {"restartPolicy": "Never"},
            },
        }
        return self._object("batch/v1", "Job", None) | {"spec": spec}

    def secret(self, job_uid: str, keys: str, bundle: dict[str, str]) -> Manifest:
        contents = {"stringData": {container.KEYS_VARIABLE: keys, **bundle}}
        return self._object("v1", "Secret", job_uid) | contents

    def cluster(self, job_uid: str, scheduler: Manifest, workers: Manifest) -> Manifest:
        spec = {"scheduler": scheduler, "worker": workers}
        return self._object("kubernetes.dask.org/v1", "DaskCluster", job_uid) | {"spec": spec}

    def scheduler(self, time: int, idle: int) -> Manifest:
        command = in_container("scheduler", time, idle)
        probe = {"tcpSocket": {"port": "http-dashboard"}, "periodSeconds": 1}
        resources = {"requests": {"cpu": "250m", "memory": "1Gi"}}
        # The operator looks for these names.
        ports = {"tcp-comm": container.PORT, "http-dashboard": container.HEALTH_PORT}
        named = [{"name": name, "containerPort": port} for name, port in ports.items()]
        return {
            "metadata": {"annotations": _STAY},
            "spec": self._pod("scheduler", command, resources, ports=named, readinessProbe=probe),
            "service": {
                "type": "ClusterIP",
                "selector": self._labels | {"dask.org/component": "scheduler"},
                "ports": [{"name": name, "port": port} for name, port in ports.items()],
            },
        }

    def workers(self, replicas: int, placement: Placement) -> Manifest:
        own_address = {"fieldRef": {"fieldPath": "status.podIP"}}
        variables = [{"name": name, "value": value} for name, value in placement.variables.items()]
        pod = self._pod(
            "worker",
            in_container("worker", self._address),
            {"requests": placement.requests, "limits": placement.limits},
            env=[{"name": container.HOST_VARIABLE, "valueFrom": own_address}, *variables],
            # NCCL and PyTorch's data loaders need more than a container's 64 MB.
            volumeMounts=[{"name": "shared-memory", "mountPath": "/dev/shm"}],
        )
        pod["volumes"] = [{"name": "shared-memory", "emptyDir": {"medium": "Memory"}}]
        if placement.labels:
            pod["nodeSelector"] = placement.labels
        if placement.together:
            others = {"matchLabels": self._labels | {"dask.org/component": "worker"}}
            terms = [{"labelSelector": others, "topologyKey": placement.together}]
            pod["affinity"] = {
                "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
            }
        if placement.tolerated:
            pod["tolerations"] = [
                {"key": key, "operator": "Exists", "effect": "NoSchedule"}
                for key in placement.tolerated
            ]
        return {"replicas": replicas, "metadata": {"annotations": _STAY}, "spec": pod}

    @property
    def _address(self) -> str:
        # The short name holds under any cluster domain.
        return f"tls://{self.name}-scheduler:{container.PORT}"

    @property
    def _labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/managed-by": "nbcluster", LAUNCH_LABEL: self.name}

    def _object(self, version: str, kind: str, job_uid: str | None) -> Manifest:
        metadata: Manifest = {"name": self.name, "labels": self._labels}
        if job_uid:
            job = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": job_uid}
            # Blocking makes the deletion go on down to the Pods, past the operator's finalizer.
            metadata["ownerReferences"] = [job | {"blockOwnerDeletion": True}]
        return {"apiVersion": version, "kind": kind, "metadata": metadata}

    def _pod(self, role: str, command: list[str], resources: Manifest, **more: Any) -> Manifest:
        only = {
            "name": role,
            "image": self.image,
            "command": command,
            "envFrom": [{"secretRef": {"name": self.name}}],
            "resources": resources,
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        pod: Manifest = {"containers": [only | more]}
        if self.service_account:
            pod["serviceAccountName"] = self.service_account
        return pod
