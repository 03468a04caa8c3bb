"""What a kind of launch implements."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from nbcluster.client.flags import cleaned, count, flag, matching, text
from nbcluster.launch.bare.commands import STOCK_IMAGE
from nbcluster.launch.folder import Contact, LaunchFolder
from nbcluster.protocol.durations import HOUR, MINUTE, duration
from nbcluster.protocol.errors import ClusterError

MOST_WORKERS = 1024


class UnreachableError(ClusterError):
    """The service did not answer, so what was asked may or may not have happened."""


@dataclass(kw_only=True)
class Launcher(ABC):
    """One launch. A subclass is a `@dataclass(kw_only=True)` whose docstring is its help.

    Its flags are fields made by `flag`; it may declare one of these again to change the default.
    `__post_init__` refuses wrong combinations, and contacts nothing.

    The caller does `start()`, then `scale(workers)`, and polls `waiting_reason()` until that many
    have joined. It calls `close()` once, however far `start()` got. No method is called in a
    thread with a running event loop, and Ctrl-C is held back until a call returns, so each call
    should be short and have its own timeout.

    The caller also gives the scheduler `limits.Limits`, which closes it and its workers after
    `time` or `idle`. A service that would restart them, or go on billing, needs telling as well.
    """

    # The extra that installs the library, and the module whose absence shows that it is missing.
    extra: ClassVar[str]
    library: ClassVar[str]

    workers: int = flag(
        "how many workers, one for each machine or job", "N", count, default=2, short="-n"
    )
    time: int = flag("stop everything after this long", "TIME", duration, default=12 * HOUR)
    idle: int = flag(
        "stop after this long with no notebook connected and no run at work",
        "TIME",
        duration,
        default=10 * MINUTE,
    )

    @abstractmethod
    def dry_run(self) -> str:
        """What would be submitted, with no secret in it. Contacts nothing and writes nothing."""

    @abstractmethod
    def start(self) -> None:
        """Ask for a scheduler, here or there. It need not be up on return."""

    def scheduler(self) -> Contact | None:
        """None until the scheduler is up; it is polled."""
        return self.folder.contact

    @abstractmethod
    def scale(self, workers: int) -> None:
        """Ask for this many in all, and do not wait. When it shrinks, no worker is in a run.

        After a failed or interrupted growth, it is called again with the earlier number.
        """

    @abstractmethod
    def waiting_reason(self) -> str | None:
        """Why the scheduler or a worker is not here yet, in the queue's words, if it says.

        Raises `ClusterError`, with the cause, if waiting longer is of no use. An
        `UnreachableError` is only one more reason: an outage must not cost a place in the queue.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop and delete everything. Raises `ClusterError`, with the command to finish by hand,
        if something may be left."""

    def rejoin_file(self) -> Path | None:
        """A cluster file with which a new kernel can connect."""
        return self.folder.cluster_file if self.folder.cluster_file.exists() else None

    @cached_property
    def folder(self) -> LaunchFolder:
        return LaunchFolder()

    @classmethod
    def from_flags(cls, given: dict[str, Any]) -> Self:
        values = cleaned(cls, given)
        check_size(values.get("workers", 1))
        return cls(**values)


def memory_size(name: str, value: Any) -> str:
    """As 16Gi. To Slurm's users 16G and 16GB are that too; to Kubernetes, 16m is 0.016 bytes."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([MGT])I?B?", text(name, value).upper())
    if not found or float(found[1]) * 1024 ** "MGT".index(found[2]) < 256:
        raise ClusterError(f"{name} must be 256M or more, with a unit, such as 16G, not {value!r}.")
    return f"{found[1]}{found[2]}i"


def image_flag() -> Any:
    description = (
        "a container image with `python`; default: the stock one of the notebook's version"
    )
    return flag(description, "IMAGE", _image, default=STOCK_IMAGE)


def _image(name: str, value: Any) -> str:
    # A registry's web page shows the name as a link.
    bare = re.sub(r"^(https?|docker)://", "", text(name, value))
    return matching(r"[a-z0-9][\w./:@-]*", "like REGISTRY/PATH:TAG")(name, bare)


def check_size(workers: int) -> None:
    if workers > MOST_WORKERS:
        raise ClusterError(f"{workers} workers is over the limit of {MOST_WORKERS}.")
