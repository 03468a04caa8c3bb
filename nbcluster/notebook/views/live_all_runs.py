"""Keeps the output of `%cluster status --all` up to date after its cell has ended."""

import contextvars
import threading
import time
from dataclasses import replace

from IPython.display import DisplayHandle

from nbcluster.client.cluster import Cluster
from nbcluster.client.tables import Table
from nbcluster.notebook.views.all_runs import Room
from nbcluster.protocol.errors import ClusterError

REFRESH_SECONDS = 2.0

# Only the newest is live, so that running the cell again and again costs nothing more.
_ending = threading.Event()


def show(cluster: Cluster) -> None:
    """An ordinary output and no widget: it has a text form, and is saved with the notebook."""
    global _ending
    room, handle = Room(cluster._connection), DisplayHandle()
    table = room.table()
    _ending.set()
    _ending = ending = threading.Event()
    handle.display(table)
    threading.Thread(
        # ipykernel takes from the context which cell an output belongs to.
        target=contextvars.copy_context().run,
        args=(_refresh, cluster, room, handle, table, ending),
        name="nbcluster status",
        daemon=True,
    ).start()


def _refresh(
    cluster: Cluster, room: Room, handle: DisplayHandle, table: Table, ending: threading.Event
) -> None:
    why = "`%cluster status --all` shows the present."
    try:
        while not ending.wait(REFRESH_SECONDS) and not cluster._closed:
            shown, table = table, room.table()
            # Traffic would keep an idle kernel from being culled.
            if (repr(table), table._repr_html_()) != (repr(shown), shown._repr_html_()):
                handle.update(table)
    except ClusterError as lost:
        why = str(lost)
    handle.update(replace(table, caption=f"As of {time.strftime('%H:%M')}: {table.caption} {why}"))
