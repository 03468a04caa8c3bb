"""From what the user names to a connected cluster."""

import getpass
import os
import re
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client

from nbcluster import settings
from nbcluster.client.cluster import Cluster, Nodes
from nbcluster.client.connect.cluster_file import FORMAT_FIELD, ClusterFile, read_target
from nbcluster.client.connect.connection import SchedulerLostError
from nbcluster.client.connect.dialing import dial, wants_tls
from nbcluster.client.connect.local import LocalNodes
from nbcluster.client.options import plain_name, whole_number
from nbcluster.protocol.errors import ClusterError, too_few_workers

DEFAULT_PORT = 8786
LONGEST_USER = 64

_HOST_AND_PORT = re.compile(r"[\w.:%\[\]-]+")


@dataclass
class _Current:
    cluster: Cluster
    # What was asked for: an address, a cluster file, a Dask client or cluster, or None.
    target: object
    user: str


_current: _Current | None = None
# The sidebar connects in a thread. A cell that runs meanwhile must not start a second cluster.
connecting = threading.RLock()


def current() -> Cluster | None:
    """The cluster that the magics use: the latest connected, unless it is closed."""
    return _current.cluster if _current and not _current.cluster._closed else None


def connect(target: Any = None, workers: int | None = None, user: str | None = None) -> Cluster:
    """Join a Dask cluster, or start local workers. Asking again for the same one is harmless.

    `target` is a cluster file from `nbcluster serve`, a scheduler's address, a scheduler file, or
    a Dask client or cluster. With none, it is Dask's configured scheduler, or else `workers` local
    workers: one for each GPU, else 2. The queue is fair between each `user`, by default the login.
    """
    global _current
    settings.check()
    if workers is not None:
        workers = whole_number("workers", workers)
    target = resolve(target)
    user = _user_name(user)
    previous = _current if current() else None
    if previous and (previous.target, previous.user) == (target, user):
        try:
            # Dask's client finds a restarted scheduler by itself, which does not know us yet.
            previous.cluster._connection.join()
            present = len(previous.cluster._connection.workers())
        except SchedulerLostError:
            present = None
        if present is not None and target is not None:
            _check_enough(workers, present)
            return previous.cluster
        if present and workers in (None, present):
            return previous.cluster

    cluster = _open(target, workers, user)
    _current = _Current(cluster, target, user)
    return cluster


def adopt(target: object, nodes: Nodes, user: str | None = None) -> Cluster:
    """Connect to what a launcher has started, and make it current. Closing it closes `nodes`."""
    global _current
    user = _user_name(user)
    cluster = _open(target, None, user, nodes)
    _current = _Current(cluster, cluster._connection.address, user)
    return cluster


def _open(target: object, workers: int | None, user: str, nodes: Nodes | None = None) -> Cluster:
    with ExitStack() as started:
        if target is None:
            nodes = local = LocalNodes(workers)
            target = local.address
        if nodes:
            started.callback(nodes.close)
        if isinstance(target, Client):
            client = target
        else:
            client = dial(target)
            started.callback(client.close, timeout=settings.seconds("connect-timeout"))
        release = ExitStack()
        try:
            cluster = Cluster(client, user, release.close, nodes)
        except OSError as error:
            raise ClusterError(f"The scheduler stopped answering ({error}). Try again.") from None
        started.callback(cluster.close)
        _check_enough(workers, len(cluster._connection.workers()))
        release.push(started.pop_all())
        return cluster


def _check_enough(wanted: int | None, present: int) -> None:
    if wanted and wanted > present:
        raise ClusterError(too_few_workers(wanted, present))


def _user_name(given: object) -> str:
    if given is None:
        try:
            return getpass.getuser()
        except (KeyError, OSError):
            raise ClusterError("This account has no login name. Give one: --user NAME.") from None
    name = plain_name(given) if isinstance(given, str) else ""
    if not 0 < len(name) <= LONGEST_USER or not name.isprintable() or "/" in name:
        raise ClusterError(
            f"A user's name is 1 to {LONGEST_USER} characters of ordinary text, with no slash."
        )
    return name


def resolve(target: Any) -> object:
    if target is None:
        target = dask.config.get("scheduler-address", None) or dask.config.get(
            "scheduler-file", None
        )
    if target is None or isinstance(target, Client | ClusterFile):
        return target
    if isinstance(target, str | os.PathLike):
        return _address(os.fspath(target).strip())
    if hasattr(target, "scheduler_address"):
        return target
    raise ClusterError(
        f"Cannot connect to a {type(target).__name__}. Give a cluster file's path, a "
        "scheduler's address, a scheduler file, or a Dask client or cluster."
    )


def _address(text: str) -> str | ClusterFile:
    if FORMAT_FIELD in text or "PRIVATE KEY" in text or "\n" in text:
        raise ClusterError(
            "That looks like the contents of a file. Give its path instead, so that no key is "
            "saved with the notebook."
        )
    if "://" not in text and _names_a_file(text):
        return read_target(Path(text).expanduser())
    if text.startswith(("http://", "https://")):
        raise ClusterError(
            f"{text} looks like Dask's dashboard. Use the scheduler's own address, which is "
            f"usually tcp://HOST:{DEFAULT_PORT}."
        )
    address = text.rstrip("/") if "://" in text else f"{'tls' if wants_tls() else 'tcp'}://{text}"
    return address if re.search(r":\d+(/|$)|^inproc", address) else f"{address}:{DEFAULT_PORT}"


def _names_a_file(text: str) -> bool:
    no_host = not _HOST_AND_PORT.fullmatch(text) or text.lower().endswith((".json", ".txt"))
    return no_host or os.path.isfile(text)  # noqa: PTH113 - Path's raises for a long name
