"""What a kind of launch implements."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from distributed import Security

from nbcluster.client.flags import cleaned, count, flag, matching, text
from nbcluster.protocol.durations import HOUR, MINUTE, duration
from nbcluster.protocol.errors import ClusterError

MOST_WORKERS = 1024
# A scheduler's address, and the keys to it.
Contact = tuple[str, Security | None]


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

    @abstractmethod
    def scheduler(self) -> Contact | None:
        """None until the scheduler is up; it is polled."""

    @abstractmethod
    def scale(self, workers: int) -> None:
        """Ask for this many in all, and do not wait. When it shrinks, no worker is in a run.

        After a failed or interrupted growth, it is called again with the earlier number.
        """

    @abstractmethod
    def waiting_reason(self) -> str | None:
        """Why the scheduler or a worker is not here yet, in the queue's words, if it says.

        Raises `ClusterError`, with the cause, if waiting longer is of no use.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop and delete everything. Raises `ClusterError`, with the command to finish by hand,
        if something may be left."""

    def rejoin_file(self) -> Path | None:
        """A cluster file, written by now, with which a new kernel can connect."""
        return None

    @classmethod
    def from_flags(cls, given: dict[str, Any]) -> Self:
        values = cleaned(cls, given)
        check_size(values.get("workers", 1))
        return cls(**values)


def image_flag() -> Any:
    description = "a container image with this nbcluster and Python; see docker/Dockerfile"
    return flag(description, "IMAGE", _image, required=True)


def _image(name: str, value: Any) -> str:
    # A registry's web page shows the name as a link.
    bare = re.sub(r"^(https?|docker)://", "", text(name, value))
    return matching(r"[a-z0-9][\w./:@-]*", "like REGISTRY/PATH:TAG")(name, bare)


def check_size(workers: int) -> None:
    if workers > MOST_WORKERS:
        raise ClusterError(f"{workers} workers is over the limit of {MOST_WORKERS}.")
