"""A scheduler and workers as Pods, which the Dask operator makes.

dask-kubernetes' KubeCluster is not used: it waits for ever on a Pod that cannot start, knows no
TLS, and shrinks by retiring working Pods while pending ones stay.
"""

import json
import logging
import shlex
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml

from nbcluster.client.flags import count, flag, matching, text
from nbcluster.launch.bare import commands
from nbcluster.launch.bare.bundle import Bundle
from nbcluster.launch.folder import Contact
from nbcluster.launch.kubernetes.manifests import LAUNCH_LABEL, Manifest, Manifests, Placement
from nbcluster.launch.kubernetes.reasons import deployment_reason, is_ready, pod_reason, role_of
from nbcluster.launch.launcher import Launcher, UnreachableError, image_flag, memory_size
from nbcluster.launch.node import container
from nbcluster.protocol.errors import ClusterError

GPU = "nvidia.com/gpu"
DEFAULT_REQUESTS = {"cpu": "1", "memory": "4Gi"}
# The Job's deadline is this much later than the scheduler's own, which stops more gently.
SPARE_SECONDS = 120
OPERATOR_SECONDS = 60
SETTLE_SECONDS = 15
EXIT_SECONDS = 90
_POLL_SECONDS = 0.3
_TUNNEL = "nbcluster.launch.kubernetes.tunnel"
_SEE_OPERATOR = "The manual's page on Kubernetes shows how to install it."
_name = matching(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", "lower-case letters, digits and hyphens")

logger = logging.getLogger(__name__)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


@dataclass(kw_only=True)
class Kubernetes(Launcher):
    """Run the scheduler and each worker in a Pod, on the cluster that kubectl uses."""

    extra = "kubernetes"
    library = "dask_kubernetes"

    image: str = image_flag()
    namespace: str | None = flag("default: the context's", "NAME", _name)
    context: str | None = flag(
        "kubectl's name for the cluster; default: the current one", "NAME", text
    )
    gpus: int | None = flag("NVIDIA GPUs for each worker", "N", partial(count, lowest=0))
    cores: int | None = flag("for each worker; default: 1, and any that are free", "N", count)
    memory: str | None = flag(
        "for each worker; default: 4G, and any that is free", "SIZE", memory_size
    )
    service_account: str | None = flag("the Pods' identity, and pull secrets", "NAME", _name)

    def __post_init__(self) -> None:
        self._name = self.folder.name
        self._manifests = Manifests(self._name, self.image, self.service_account)
        self._replicas = self.workers
        self._deadline = self.time + SPARE_SECONDS
        self._opened = ExitStack()
        self._may_exist = self._has_had_workers = False

    def placement(self) -> Placement:
        limits = {"cpu": self.cores, "memory": self.memory, GPU: self.gpus}
        chosen = {name: str(amount) for name, amount in limits.items() if amount}
        return Placement(DEFAULT_REQUESTS | chosen, chosen, tolerated=[GPU] if self.gpus else [])

    def dry_run(self) -> str:
        objects = [
            self._manifests.job(self._deadline),
            *self._owned("JOB_UID", container.HIDDEN, commands.SHOWN),
        ]
        heading = (
            f"# To be made in {self.namespace or 'the default namespace'} "
            f"of {self.context or 'the current context'}\n"
        )
        return heading + yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False).rstrip()

    def start(self) -> None:
        from nbcluster.launch.kubernetes.api import Namespace, RefusedError

        self._api = api = Namespace(self.context, self.namespace)
        self._opened.callback(api.close)
        try:
            self._find("DaskCluster")
        except RefusedError as error:
            if error.status != 404:
                raise
            raise ClusterError(f"This cluster has no Dask operator. {_SEE_OPERATOR}") from None
        api.check_tunnel_allowed()
        self.folder.make()
        bundle = commands.as_variables(Bundle().pack())
        self._began, self._may_exist = time.monotonic(), True
        try:
            job = api.create(self._manifests.job(self._deadline))
        except RefusedError:
            self._may_exist = False
            raise
        for each in self._owned(job["metadata"]["uid"], self.folder.keys.pack(), bundle):
            api.create(each)
        logger.info("Made the Job and DaskCluster %s in the namespace %s", self._name, api.name)

    def scheduler(self) -> Contact | None:
        try:
            pod = next(filter(is_ready, self._find("Pod", "scheduler")))["metadata"]["name"]
        except (StopIteration, UnreachableError):
            return None
        orders = [self._api.context, self._api.name, pod, str(self.folder.path), self._deadline]
        self.folder.start("tunnel", _TUNNEL, f"{json.dumps(orders)}\n")
        return self.folder.contact

    def scale(self, workers: int) -> None:
        if workers < self._replicas:
            # Left to choose, the operator would keep Pods that are still waiting for a Node.
            for name in self._most_wanted_first()[workers:]:
                logger.info("Deleting the surplus Deployment %s", name)
                self._api.delete("Deployment", name)
        if workers != self._replicas:
            self._replicas = workers
            self._api.patch("DaskCluster", self._name, {"spec": {"worker": {"replicas": workers}}})

    def waiting_reason(self) -> str | None:
        if not any("deletionTimestamp" not in job["metadata"] for job in self._find("Job")):
            raise ClusterError(f"The Job {self._name} has ended or was deleted, with its cluster.")
        pods, deployments = self._find("Pod"), self._find("Deployment")
        self._spare_queue_time(pods)
        if not deployments:
            if time.monotonic() - self._began > OPERATOR_SECONDS:
                raise ClusterError(
                    f"The Dask operator has not acted in {OPERATOR_SECONDS} s. Check that it is "
                    f"running, and that it watches the namespace {self._api.name}. {_SEE_OPERATOR}"
                )
            return "waiting for the Dask operator"
        reasons = [*map(deployment_reason, deployments)]
        # The scheduler first: nothing works without it.
        for role in ("scheduler", "worker"):
            of_role = [(pod_reason(pod), pod) for pod in pods if role_of(pod) == role]
            counts = Counter(reason for reason, _ in of_role if reason)
            for reason, _ in counts.most_common(1):
                pod = next(pod for its, pod in of_role if its == reason)
                reasons.append(f"{reason} {self._autoscaler_says(pod)}".strip())
        building = commands.BUILDING if self.image == commands.STOCK_IMAGE else None
        return next(filter(None, reasons), building)

    def close(self) -> None:
        try:
            if self._may_exist:
                self._delete_all()
        except ClusterError as error:
            where = ["--namespace", self._api.name]
            where += ["--context", self._api.context] if self._api.context else []
            command = ["kubectl", "delete", "job", self._name, "--cascade=foreground", *where]
            raise ClusterError(
                f"{error}\nPods may be left until the --idle limit. To delete them now: "
                f"{shlex.join(command)}"
            ) from None
        finally:
            self.folder.close()
            self._opened.close()

    def _owned(self, job_uid: str, keys: str, bundle: dict[str, str]) -> list[Manifest]:
        made = self._manifests
        scheduler = made.scheduler(self.time, self.idle)
        workers = made.workers(self.workers, self.placement())
        return [made.secret(job_uid, keys, bundle), made.cluster(job_uid, scheduler, workers)]

    def _find(self, kind: str, component: str | None = None) -> list[Manifest]:
        labels = f"{LAUNCH_LABEL}={self._name}"
        labels += f",dask.org/component={component}" if component else ""
        return self._api.find(kind, labelSelector=labels)

    def _autoscaler_says(self, pod: Manifest) -> str:
        """Whether a Node is on its way, or why not."""
        if pod["spec"].get("nodeName"):
            return ""
        about = f"involvedObject.uid={pod['metadata']['uid']},source=cluster-autoscaler"
        events = self._api.find("Event", fieldSelector=about)
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        return f"Autoscaler: {latest['message']}" if latest else ""

    def _spare_queue_time(self, pods: list[Manifest]) -> None:
        """`time` counts from the first worker, and the Job's deadline from the Job's start."""
        self._has_had_workers |= any(role_of(pod) == "worker" and is_ready(pod) for pod in pods)
        deadline = int(time.monotonic() - self._began) + self.time + SPARE_SECONDS
        if not self._has_had_workers and deadline > self._deadline + SPARE_SECONDS // 4:
            self._api.patch("Job", self._name, {"spec": {"activeDeadlineSeconds": deadline}})
            self._deadline = deadline

    def _most_wanted_first(self) -> list[str]:
        """The workers' Deployments, once the operator has made all that it was last asked for."""
        patience = time.monotonic() + SETTLE_SECONDS
        while len(found := self._find("Deployment", "worker")) < self._replicas:
            if time.monotonic() > patience:
                break
            time.sleep(_POLL_SECONDS)
        ready = [pod["metadata"]["name"] for pod in self._find("Pod", "worker") if is_ready(pod)]

        def rank(metadata: Manifest) -> tuple[bool, str]:
            is_working = any(pod.startswith(metadata["name"]) for pod in ready)
            return not is_working, metadata["creationTimestamp"]

        return [each["name"] for each in sorted((one["metadata"] for one in found), key=rank)]

    def _delete_all(self) -> None:
        began = last_costly = time.monotonic()
        while True:
            try:
                left = self._delete_once()
                # An operator that is off holds some objects for ever. Only these can cost anything.
                costly = [each["metadata"]["name"] for each in left if _may_run(each)]
                if costly:
                    last_costly = time.monotonic()
                elif not left or time.monotonic() - last_costly > SETTLE_SECONDS:
                    return
                problem = f"After {EXIT_SECONDS} s, Kubernetes still has {', '.join(costly[:3])}."
            except UnreachableError as error:
                problem, last_costly = str(error), time.monotonic()
            if last_costly - began > EXIT_SECONDS:
                raise ClusterError(problem)
            time.sleep(_POLL_SECONDS)

    def _delete_once(self) -> list[Manifest]:
        self._api.delete("Job", self._name, "Foreground")
        owners = self._find("Job") + self._find("DaskCluster")
        # The operator gives a new group its owner a moment after making it.
        self._api.delete("DaskWorkerGroup", f"{self._name}-default", "Foreground")
        return owners + self._find("Deployment") + self._find("Pod")


def _may_run(manifest: Manifest) -> bool:
    """A Pod, or an object that is still free to make one."""
    return "containers" in manifest["spec"] or "deletionTimestamp" not in manifest["metadata"]
