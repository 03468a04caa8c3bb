"""Starting workers on other machines. Schedulers import from here too, so it loads lazily."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, overload

if TYPE_CHECKING:
    from nbcluster.client.cluster import Cluster


@overload
def start(kind: str, *, dry_run: Literal[True], **flags: Any) -> str: ...


@overload
def start(kind: str, **flags: Any) -> "Cluster": ...


def start(kind: str, **flags: Any) -> Any:
    """Launch workers with `ssh`, `slurm`, `kubernetes`, `gke` or `vertex`, and connect to them.

    The flags are those of `%cluster start`, such as `workers=4` or `time="2h"`. Returns the
    `Cluster` once every worker has joined; closing it stops them. With `dry_run=True` it contacts
    nothing, and returns the text of what it would submit.
    """
    return import_module("nbcluster.launch.starting").start(kind, flags)
