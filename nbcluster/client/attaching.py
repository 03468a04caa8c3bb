"""Taking over a run that another kernel submitted."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from nbcluster.client.connection import Connection
from nbcluster.client.delivery import FetchedValues
from nbcluster.client.options import suggestion
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import Parcel, RunSpec
from nbcluster.protocol.summary import RECORD_FORMAT
from nbcluster.shipping.inputs import open_inputs


def find_run(connection: Connection, user: str, name: str | None) -> str:
    """The id of the user's latest run, or of their latest of that name."""
    everyones = connection.summaries()
    own = [run for run in everyones if run.user == user]
    if found := [run for run in own if name in (None, run.name)]:
        latest = found[-1]
        # Where a class shares one login, it is most likely a neighbour's.
        if name is None and latest.kernel_is_connected and latest.kernel != connection.kernel:
            orphans = [run.name for run in own if not run.kernel_is_connected]
            hint = f" The latest whose kernel has gone is {orphans[-1]}." if orphans else ""
            raise ClusterError(
                f"The latest run of {user}, {latest.name}, belongs to a notebook that is still "
                f"connected. Say which you mean: `%cluster attach NAME`.{hint}"
            )
        return latest.id
    others = sorted({run.user for run in everyones if name == run.name})
    if others:
        raise ClusterError(
            f"{name} is a run of {', '.join(others)}, and you are connected as {user}. "
            "Run your `%cluster connect` line again with `--user NAME` to say who you are."
        )
    if not own:
        raise ClusterError(
            f"This cluster holds no run of the user {user}. A cluster that a notebook starts ends "
            "with its kernel; others keep a run for the setting nbcluster.runs-kept-for."
        )
    names = dict.fromkeys(run.name for run in own[-10:])
    raise ClusterError(f"There is no run named {name!r}. {suggestion(str(name), names)}")


def spec_of(connection: Connection, run: str) -> RunSpec:
    head = connection.head(run)
    if head.format != RECORD_FORMAT:
        raise ClusterError(f"The run's record has format {head.format}. Upgrade nbcluster.")
    return head.spec


def reuse_logdir(spec: RunSpec, taken: Collection[Path]) -> Path | None:
    """The run's own folder, less its event files, since they are about to be written whole."""
    if spec.logdir is None:
        return None
    folder = (Path.cwd() / spec.logdir).resolve()
    files = (
        list(folder.rglob("events.out.tfevents.*")) if folder.is_relative_to(Path.cwd()) else None
    )
    if files is None or folder in taken or (files and not any(spec.id in f.name for f in files)):
        return None
    for file in files:
        if file.name.endswith(spec.id):
            file.unlink()
    return folder


class RebuiltInputs:
    """A cell's results refer to the objects that it was sent, which this kernel never had."""

    def __init__(self, connection: Connection, inputs: Parcel) -> None:
        self._fetched = FetchedValues(connection, inputs)
        self.values: dict[str, Any] = {}

    def open(self, namespace: dict[str, Any]) -> list[object]:
        return open_inputs(self._fetched.parcel, self._fetched.open, namespace, self.values)
