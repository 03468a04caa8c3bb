"""Taking over a run that another kernel submitted."""

import os
import socket
from collections.abc import Collection, Sequence
from pathlib import Path

from nbcluster.client.connect.connection import Connection
from nbcluster.client.flags import suggestion
from nbcluster.client.run.all_runs import MOST_NAMED, is_named, own_labels
from nbcluster.protocol.blobs import blob_of
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import RunSpec
from nbcluster.protocol.summary import RECORD_FORMAT, RunSummary


def this_notebook() -> str:
    """Its machine, its folder and, if Jupyter started this kernel, its file."""
    place = socket.gethostname(), Path.cwd(), os.environ.get("JPY_SESSION_NAME")
    return blob_of(repr(place).encode()).digest


def find_run(
    runs: Sequence[RunSummary], name: str | None, user: str, notebook: str, kernel: str
) -> str:
    """The id of the run that is meant. A class may share a login, so this notebook's own come
    first, and nothing is guessed between those of others."""
    own = [run for run in runs if run.user == user]
    found = [run for run in own if name is None or is_named(run, name)]
    if not found:
        raise _no_such_run(runs, own, name, user)
    found = [run for run in found if run.notebook == notebook] or found
    latest = found[-1]
    is_followed = latest.kernel_is_connected and latest.kernel != kernel
    is_only_one = name is not None and len({run.kernel for run in found}) == 1
    if len({run.notebook for run in found}) == 1 and (is_only_one or not is_followed):
        return latest.id
    label = own_labels(runs, user)
    choices = ", ".join(
        f"{label[run.id]} ({run.state}, its kernel "
        f"{'is connected' if run.kernel_is_connected else 'has gone'})"
        for run in list({run.kernel: run for run in found}.values())[-MOST_NAMED:]
    )
    raise ClusterError(
        f"Other notebooks also connect as {user}. Say which run, with `%cluster attach RUN`: "
        f"{choices}."
    )


def _no_such_run(
    runs: Sequence[RunSummary], own: Sequence[RunSummary], name: str | None, user: str
) -> ClusterError:
    if others := sorted({run.user for run in runs if name and is_named(run, name)}):
        return ClusterError(
            f"{name} is a run of {', '.join(others)}, and you are connected as {user}. "
            "Run your `%cluster connect` line again with `--user NAME` to say who you are."
        )
    if trials := [run for run in own if run.sweep and run.name.rpartition(".")[0] == name]:
        choices = ", ".join(f"{run.name} ({run.state})" for run in trials[-MOST_NAMED:])
        return ClusterError(
            f"{name} is a sweep, which only its own kernel could go on with. Attach to one of its "
            f"trials, with `%cluster attach RUN`: {choices}."
        )
    if not own:
        return ClusterError(
            f"This cluster holds no run of the user {user}. A cluster that a notebook starts ends "
            "with its kernel; others keep a run for the setting nbcluster.runs-kept-for."
        )
    names = dict.fromkeys(run.name for run in own[-MOST_NAMED:])
    return ClusterError(f"There is no run named {name!r}. {suggestion(str(name), names)}")


def spec_of(connection: Connection, run: str) -> RunSpec:
    head = connection.head(run)
    if head.format != RECORD_FORMAT:
        raise ClusterError(f"The run's record has format {head.format}. Upgrade nbcluster.")
    return head.spec


def reuse_logdir(spec: RunSpec, taken: Collection[Path]) -> Path | None:
    """The run's own folder, unless another run has taken it."""
    if spec.logdir is None:
        return None
    folder = (Path.cwd() / spec.logdir).resolve()
    files = (
        list(folder.rglob("events.out.tfevents.*")) if folder.is_relative_to(Path.cwd()) else None
    )
    own = spec.storage.id if spec.storage else spec.id
    if files is None or folder in taken or (files and not any(own in f.name for f in files)):
        return None
    return folder
