"""From what the user names to a connected cluster."""

import getpass
import os
import re
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client
from distributed.comm.registry import get_backend

from nbcluster import settings
from nbcluster.client.cluster import Cluster, cluster_handle
from nbcluster.client.connect.cluster_file import FORMAT_FIELD, ClusterFile, read_target
from nbcluster.client.connect.connection import SchedulerLostError
from nbcluster.client.connect.dialing import client_of, wants_tls
from nbcluster.client.connect.local import LocalNodes
from nbcluster.client.connect.wrong_port import DEFAULT_PORT
from nbcluster.client.flags import suggestion, whole_number
from nbcluster.client.options import plain_name
from nbcluster.client.session import Nodes, Session
from nbcluster.protocol.errors import ClusterError, too_few_workers

LONGEST_USER = 64

_SCHEMES = ("tcp", "tls")
_HOST_AND_PORT = re.compile(r"[\w.:%\[\]-]+")


_session: Session | None = None
# What it was asked for: an address, a cluster file, a Dask client or cluster, or None.
_target: object = None
# Those that a later `connect` has replaced. They stay open, and their runs go on.
_replaced: list[Session] = []
# The sidebar connects in a thread. A cell that runs meanwhile must not start a second cluster.
connecting = threading.RLock()


def current() -> Cluster | None:
    """Return the cluster that the magics use: the latest connected, or None if that is closed."""
    return cluster_handle(session) if (session := current_session()) else None


def connect(target: Any = None, workers: int | None = None, user: str | None = None) -> Cluster:
    """Join a Dask cluster, or start local workers. Asking again for the same one is harmless.

    Args:
        target: A cluster file from `nbcluster serve`, a scheduler's address, a scheduler file, or
            a Dask client or cluster. None means Dask's configured scheduler, or else local workers.
        workers: How many local workers to start: by default one for each GPU or TPU, else 2. With a
            `target`, the fewest that it must have.
        user: Your name on the cluster, by default the login. The queue is fair between users.

    Returns:
        The cluster, which is also `current()` from now on.

    Raises:
        ClusterError: If it cannot be reached, has too few workers, or runs other versions.
    """
    return cluster_handle(open_session(target, workers, user))


def current_session() -> Session | None:
    return _session if _session and not _session.is_closed else None


def open_sessions() -> list[Session]:
    """Oldest first, so the current one is last."""
    return [each for each in (*_replaced, _session) if each and not each.is_closed]


def open_session(target: object, workers: int | None = None, user: str | None = None) -> Session:
    global _session, _target
    settings.check()
    if workers is not None:
        workers = whole_number("workers", workers)
    named, target, user = target, resolve(target), user_name(user)
    if (previous := current_session()) and (_target, previous.user) == (target, user):
        with suppress(SchedulerLostError):
            # Dask's client finds a restarted scheduler by itself, which does not know us yet.
            previous.connection.join()
            present = len(previous.connection.workers())
            if target is not None:
                _check_enough(workers, present)
            if target is not None or (present and workers in (None, present)):
                return previous
    opened = _open(target, workers, user)
    if isinstance(target, ClusterFile) and isinstance(named, str | os.PathLike):
        opened.target = os.fspath(named)
    _replaced[:] = open_sessions()
    _session, _target = opened, target
    return _session


def adopt(client: Client, nodes: Nodes) -> Session:
    """Connect to what a launcher has started, and make it current. Closing it closes `nodes`."""
    global _session, _target
    opened = _open(client, None, user_name(None), nodes)
    _replaced[:] = open_sessions()
    _session = opened
    _target = _session.connection.address
    return _session


def _open(target: object, workers: int | None, user: str, nodes: Nodes | None = None) -> Session:
    with ExitStack() as started:
        if target is None:
            nodes = local = LocalNodes(workers)
            target = local.address
        if nodes:
            started.callback(nodes.close)
        client = started.enter_context(client_of(target))
        release = ExitStack()
        try:
            session = Session(client, user, release.close, nodes)
        except OSError as error:
            raise ClusterError(f"The scheduler stopped answering ({error}). Try again.") from None
        started.callback(session.close)
        if not isinstance(target, Client):
            session.connection.redial = lambda: release.enter_context(client_of(target))
        _check_enough(workers, len(session.connection.workers()))
        release.push(started.pop_all())
        return session


def _check_enough(wanted: int | None, present: int) -> None:
    if wanted and wanted > present:
        raise ClusterError(too_few_workers(wanted, present))


def user_name(given: object) -> str:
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
    if typo := re.fullmatch(r"(?i)(tcp|tls)(?::/|:?\\\\|;?//)(\w.*)", text):
        raise ClusterError(f"{text} is not an address. Did you mean {typo[1].lower()}://{typo[2]}?")
    if "://" not in text and _names_a_file(text):
        return read_target(Path(text).expanduser())
    if text.startswith(("http://", "https://")):
        raise ClusterError(
            f"{text} looks like Dask's dashboard. Use the scheduler's own address, which is "
            f"usually tcp://HOST:{DEFAULT_PORT}."
        )
    address = text.rstrip("/") if "://" in text else f"{'tls' if wants_tls() else 'tcp'}://{text}"
    scheme, _, place = address.partition("://")
    _check_scheme(scheme, place)
    if scheme == "inproc":
        return address
    if not (port := re.search(r":([^:\]/]*)(/|$)", place)):
        return f"{address}:{DEFAULT_PORT}"
    if not (port[1].isdecimal() and 0 < int(port[1]) < 2**16):
        raise ClusterError(
            f"{port[1]!r} in {text} is not a port. A scheduler's is usually {DEFAULT_PORT}."
        )
    return address


def _check_scheme(scheme: str, place: str) -> None:
    try:
        get_backend(scheme)
    except ValueError:
        # Swapped letters are too many changes in so short a word for `suggestion`.
        meant = next((known for known in _SCHEMES if sorted(known) == sorted(scheme.lower())), "")
        hint = f"Did you mean {meant}://{place}?" if meant else suggestion(scheme, _SCHEMES)
        raise ClusterError(f"A scheduler's address cannot begin with {scheme}://. {hint}") from None


def _names_a_file(text: str) -> bool:
    no_host = not _HOST_AND_PORT.fullmatch(text) or text.lower().endswith((".json", ".txt"))
    return no_host or os.path.isfile(text)  # noqa: PTH113 - Path's raises for a long name
