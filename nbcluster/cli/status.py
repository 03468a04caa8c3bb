"""The commands that look at a cluster and leave."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from distributed import Client

from nbcluster.client.connect.cluster_file import read_cluster_file
from nbcluster.client.connect.connection import Connection
from nbcluster.client.connect.dialing import dial
from nbcluster.notebook.views.all_runs import AllRuns
from nbcluster.notebook.views.tables import workers_table


@contextmanager
def client_for(path: Path) -> Iterator[Client]:
    client = dial(read_cluster_file(path))
    try:
        yield client
    finally:
        client.close()


def status(path: Path) -> str:
    with client_for(path) as client:
        connection = Connection(client, joins=False)
        return f"{workers_table(connection)!r}\n\n{AllRuns(connection).table()!r}"
