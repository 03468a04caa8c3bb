"""The commands that look at a cluster and leave."""

from pathlib import Path

from nbcluster.client.connect.cluster_file import read_cluster_file
from nbcluster.client.connect.connection import Connection
from nbcluster.client.connect.dialing import client_of
from nbcluster.client.doctor import Report, examine
from nbcluster.notebook.views.all_runs import AllRuns
from nbcluster.notebook.views.tables import workers_table


def status(path: Path) -> str:
    with client_of(read_cluster_file(path)) as client:
        connection = Connection(client, is_notebook=False)
        return f"{workers_table(connection)!r}\n\n{AllRuns(connection).table()!r}"


def doctor(path: Path | None) -> Report:
    if path is None:
        return examine(None)
    with client_of(read_cluster_file(path)) as client:
        return examine(client)
