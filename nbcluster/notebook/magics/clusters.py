"""The subcommands that join, leave and examine a cluster."""

import contextlib
import os
import shlex
from collections.abc import Sequence

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbcluster.client.connect.connection import SchedulerLostError
from nbcluster.client.connect.dialing import client_of
from nbcluster.client.connect.local import LocalNodes
from nbcluster.client.connecting import connecting, current_session, open_session, resolve
from nbcluster.client.doctor import examine
from nbcluster.client.flags import flag
from nbcluster.client.session import Session
from nbcluster.client.tables import Table, counted
from nbcluster.notebook.magics import launching
from nbcluster.notebook.shell import in_kernel
from nbcluster.notebook.views import live_all_runs
from nbcluster.notebook.views.all_runs import AllRuns
from nbcluster.notebook.views.out_of_sight import runs_out_of_sight
from nbcluster.notebook.views.tables import runs_table, workers_table
from nbcluster.protocol.errors import ClusterError

_NOT_CONNECTED = "Not connected. `%cluster connect` starts local workers."
_OTHERS = "Other notebooks have {} in progress or in line; `%cluster status --all` shows them."


def connected() -> Session:
    if session := current_session():
        return session
    raise ClusterError(_NOT_CONNECTED)


def connect(
    shell: InteractiveShell,
    # Several words are one file's name, such as a browser's "cluster (1).json".
    target: Sequence[str] = flag(
        "a cluster file, address or Dask variable", "TARGET", positional=True, many=True
    ),
    workers: int | None = flag(
        "to start; default: one per GPU, else 2. With TARGET: to require",
        "N",
        short="-n",
        parse=int,
    ),
    user: str | None = flag("default: your login name", "NAME"),
) -> None:
    """Join a Dask cluster, or start local workers."""
    launching.refuse_to_abandon()
    named = " ".join(target)
    if target[1:] and _is_file(target[0]) and not _is_file(named):
        name = shlex.quote(" ".join(target[1:]))
        raise UsageError(f"Only flags may follow the file. For your name, write --user {name}")
    meant = shell.user_ns.get(named, named) if target else None
    with connecting:
        if meant is None and workers:
            _resize_local(workers)
        session = open_session(meant, workers, user)
    display(workers_table(session.connection, session.user))
    for line in runs_out_of_sight(session):
        print(line)


def disconnect(shell: InteractiveShell) -> None:
    """Leave the cluster, and stop what this notebook started."""
    if session := current_session():
        session.close()
    print("Disconnected." if session else "Not connected.")


def status(
    shell: InteractiveShell,
    all: bool = flag("everyone's runs and their curves, kept up to date", default=False),  # noqa: A002
) -> None:
    """Show the workers and the runs in progress."""
    if (session := current_session()) is None:
        display(Table(_NOT_CONNECTED))
    elif all and in_kernel(shell):
        live_all_runs.show(session)
    elif all:
        display(AllRuns(session.connection).table())
    else:
        display(workers_table(session.connection, session.user))
        if live := [run for run in session.runs if not run.state.ended]:
            display(runs_table(f"{counted(len(live), 'run')} in progress.", live))
        for line in runs_out_of_sight(session):
            print(line)
        if others := [run for run in session.elsewhere(session.held_runs()) if not run.state.ended]:
            display(Table(_OTHERS.format(counted(len(others), "run"))))


def doctor(
    shell: InteractiveShell,
    target: str | None = flag(
        "as for connect; default: the connected cluster, else this machine alone",
        "TARGET",
        positional=True,
    ),
) -> None:
    """Check versions, devices, disks and the network."""
    if target is None and (session := current_session()):
        meant: object = session.connection.client
    elif (meant := resolve(shell.user_ns.get(target, target))) is None:
        print("Not connected. `%cluster doctor TARGET` examines a cluster.")
    with contextlib.nullcontext() if meant is None else client_of(meant) as client:
        print("Examining. Loading TensorFlow on each machine takes a while.", flush=True)
        display(examine(client, here="this machine" if client is None else "notebook"))


def _is_file(path: str) -> bool:
    # Path's own raise for a long name, and for an unknown ~user.
    return os.path.isfile(os.path.expanduser(path))  # noqa: PTH111, PTH113


def _resize_local(workers: int) -> None:
    """Rather than start a second cluster next to it."""
    if (session := current_session()) and isinstance(session.nodes, LocalNodes):
        with contextlib.suppress(SchedulerLostError):
            if len(session.connection.workers()) != workers:
                session.scale(workers)
