"""When two sides have different releases of nbcluster: which to upgrade, and how.

This file travels as source to workers of any release or none, so it imports nothing of ours.
"""

import asyncio
import contextlib
import inspect
import logging
import pickle
import re
import sys
from importlib import import_module, metadata
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin

# 0.1.0 calls its clients plain "nbcluster", which is how a scheduler tells them apart.
CLIENT_NAME = "nbcluster-client"
_OLD_CLIENT = re.compile(r"\w+-nbcluster-[0-9a-f]{8}-")
LEAVE_SECONDS = 1
# It is not on PyPI, where the name may be a stranger's.
_HOW = (
    "with `pip install .` in a checkout of that release or `pip install` of its wheel; "
    "for a container, build the image from that checkout"
)


def installed() -> str | None:
    try:
        return metadata.version("nbcluster")
    except metadata.PackageNotFoundError:
        return None


def mismatch(theirs: str | None, ours: str | None, us: str) -> tuple[str, str]:
    """The problem and its fix, said of a node ("it") that differs from `us`."""
    problem = f"It has {f'nbcluster {theirs}' if theirs else 'no nbcluster'}, but {us} has {ours}."
    if _numbers(theirs) > _numbers(ours):
        return problem, f"Upgrade {us}, which is older. {_install(theirs, us)}"
    return problem, f"{'Upgrade it, as it is older. ' if theirs else ''}{_install(ours)}"


def _install(release: str | None, where: str = "") -> str:
    what = "its kernel" if where == "the notebook" else "it"
    return f"Install nbcluster {release} there ({_HOW}) and restart {what}."


def _numbers(release: str | None) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", release or "")[:3]]


class ReleaseGuard(WorkerPlugin):
    """Arrives as the plugin that it wraps. A worker of another release could not even load that,
    so it gets a `Misfit` in its place."""

    idempotent = True

    def __init__(self, plugin: Any) -> None:
        self.name, self._plugin = plugin.name, pickle.dumps(plugin)

    def __reduce__(self) -> tuple[Any, ...]:
        source = inspect.getsource(sys.modules[__name__])
        names = {"source": source, "arguments": (installed(), self._plugin)}
        return eval, ("exec(source, globals()) or _admit(*arguments)", names)


def _admit(release: str, plugin: bytes) -> Any:
    return pickle.loads(plugin) if installed() == release else Misfit(release)


class Misfit(WorkerPlugin):
    """Says why, and leaves. A worker that failed to start would hang under its nanny."""

    # 0.1.0's scheduler makes one with no arguments: see worker/__init__.py.
    schedulers = "0.1.0"

    def __init__(self, schedulers: str) -> None:
        self.schedulers = schedulers

    async def setup(self, worker: Worker) -> None:
        problem, fix = mismatch(installed(), self.schedulers, "the scheduler")
        reason = f"This worker does not fit the cluster. {problem} {fix}"
        logging.getLogger("distributed.worker").error(reason)
        # So that the scheduler logs it too, and a launch stops waiting.
        with contextlib.suppress(ImportError, OSError):
            packages = import_module("nbcluster.cluster.versions").installed()
            enlist = worker.scheduler.nbcluster_enlist
            await enlist(worker=worker.contact_address, packages=packages, joined=b"")
        worker.loop.call_later(LEAVE_SECONDS, worker.close, reason=reason)


class OldClientNotice(SchedulerPlugin):
    """0.1.0 refuses a newer cluster, but tells its user to put 0.1.0 on that."""

    name = "nbcluster-old-clients"
    idempotent = True

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        if _OLD_CLIENT.match(client):
            scheduler.loop.add_callback(_tell_to_upgrade, scheduler, client)


async def _tell_to_upgrade(scheduler: Scheduler, client: str) -> None:
    # A client fails unless Dask's greeting comes by itself.
    while (stream := scheduler.client_comms.get(client)) is not None and not stream.batch_count:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    text = (
        f"nbcluster: Your nbcluster is 0.1.0, and this cluster's is {installed()}. Upgrade yours "
        "and leave the cluster as it is, whatever the error below says. Install nbcluster "
        f"{installed()} here ({_HOW}) and restart the kernel."
    )
    # Every Dask client prints this topic.
    event = 0, {"args": (text,), "file": 2, "flush": True}
    scheduler.client_send(client, {"op": "event", "topic": "print", "event": event})
