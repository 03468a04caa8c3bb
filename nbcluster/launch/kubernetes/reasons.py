"""Why a launch's Pods are not up, read from their status."""

import re

from nbcluster.launch.kubernetes.manifests import Manifest
from nbcluster.protocol.errors import ClusterError

_FIX_IMAGE = "Check --image, and that the cluster may pull it."
_BUILD_IMAGE = (
    "The image needs `python`, and either a package index or this version of nbcluster: see "
    "docker/Dockerfile."
)
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
# Any other failure to pull, such as a slow registry, may mend.
_PULL_IS_HOPELESS = re.compile(
    r"(?i)not ?found|manifest unknown|denied|unauthorized|forbidden|no match for platform"
)
_CRASHES_ALLOWED = 1


def role_of(pod: Manifest) -> str:
    return str(pod["spec"]["containers"][0]["name"])


def is_ready(pod: Manifest) -> bool:
    is_staying = "deletionTimestamp" not in pod["metadata"]
    return is_staying and condition(pod, "Ready").get("status") == "True"


def condition(of: Manifest, kind: str) -> Manifest:
    conditions = of.get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == kind), {})


def pod_reason(pod: Manifest) -> str | None:
    """Raises `ClusterError` if this Pod will never work."""
    if "deletionTimestamp" in pod["metadata"] or is_ready(pod):
        return None
    role = role_of(pod)
    if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
        # What follows is about evicting other Pods, and is the same for nearly every cause.
        message = re.split(r" (?:no new claims|preemption:)", scheduled.get("message", ""))[0]
        return f"the {role} is {scheduled.get('reason', 'not scheduled')}: {message}"
    for status in pod["status"].get("containerStatuses", []):
        if status["name"] != role:
            continue
        waiting = status["state"].get("waiting", {})
        reason, message = waiting.get("reason"), waiting.get("message", "")
        is_hopeless = reason in _PULL_FAILURES and _PULL_IS_HOPELESS.search(message)
        if is_hopeless or reason in ("InvalidImageName", "ErrImageNeverPull"):
            raise ClusterError(f"Kubernetes cannot get the {role}'s image: {message}\n{_FIX_IMAGE}")
        ended = status.get("lastState", {}).get("terminated")
        if ended and ended["exitCode"] and status["restartCount"] > _CRASHES_ALLOWED:
            raise ClusterError(_obituary(role, ended))
        if reason:
            return f"the {role} is in {reason}" + (f": {message}" if message else "")
    return f"the {role} is starting"


def _obituary(role: str, ended: Manifest) -> str:
    if ended.get("reason") == "OOMKilled":
        return f"The {role} ran out of memory as it started. Give a larger --memory."
    last_words = "\n".join(ended.get("message", "").strip().splitlines()[-12:])
    return f"The {role} keeps ending with code {ended['exitCode']}:\n{last_words}\n{_BUILD_IMAGE}"


def deployment_reason(deployment: Manifest) -> str | None:
    """Why it may not make its Pod. Raises `ClusterError` unless that is a full quota."""
    message = condition(deployment, "ReplicaFailure").get("message")
    if not message:
        return None
    if "exceeded quota" in message or "status unknown for quota" in message:
        return str(message.partition("forbidden: ")[2] or message)
    raise ClusterError(f"Kubernetes will not make the Pod: {message}")
