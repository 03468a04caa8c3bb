"""Checks for the names that Kubernetes and Google Cloud take."""

import re
from typing import Any

from nbcluster.launch.flags import Check, flag, text
from nbcluster.protocol.errors import ClusterError


def matching(pattern: str, what: str) -> Check:
    def check(name: str, value: Any) -> str:
        typed = text(name, value)
        if len(typed) > 512 or not re.fullmatch(pattern, typed, re.ASCII):
            raise ClusterError(f"{name} must be {what}, not {typed[:80]!r}.")
        return typed

    return check


def _image(name: str, value: Any) -> str:
    # A registry's web page shows the name as a link.
    bare = re.sub(r"^(https?|docker)://", "", text(name, value))
    return str(matching(r"[a-z0-9][\w./:@-]*", "like REGISTRY/PATH:TAG")(name, bare))


def image_flag() -> Any:
    description = "a container image with this nbcluster and Python; see docker/Dockerfile"
    return flag(description, "IMAGE", _image, required=True)
