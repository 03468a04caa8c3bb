"""Keeps the output of `%cluster status --all` up to date after its cell has ended."""

import threading
import time
from dataclasses import replace

from IPython.display import DisplayHandle

from nbcluster.client.session import Session
from nbcluster.client.tables import Table
from nbcluster.notebook.shell import in_thread
from nbcluster.notebook.views.all_runs import AllRuns
from nbcluster.protocol.errors import ClusterError

REFRESH_SECONDS = 2.0

# Only the newest is live, so that running the cell again and again costs nothing more.
_ending = threading.Event()


def show(session: Session) -> None:
    """An ordinary output and no widget: it has a text form, and is saved with the notebook."""
    global _ending
    view, handle = AllRuns(session.connection), DisplayHandle()
    table = view.table()
    _ending.set()
    _ending = ending = threading.Event()
    handle.display(_dated(table))
    in_thread(lambda: _refresh(session, view, handle, table, ending))


def _refresh(
    session: Session, view: AllRuns, handle: DisplayHandle, table: Table, ending: threading.Event
) -> None:
    why = "`%cluster status --all` shows the present."
    try:
        while not ending.wait(REFRESH_SECONDS) and not session.is_closed:
            shown, table = table, view.table()
            # Traffic would keep an idle kernel from being culled.
            if (repr(table), table._repr_html_()) != (repr(shown), shown._repr_html_()):
                handle.update(_dated(table))
    except ClusterError as lost:
        why = str(lost)
    # Without the last column, whose buttons would stand beside runs that may have ended.
    handle.update(
        _dated(Table(f"{table.caption} {why}", table.header, [(*r[:-1], "") for r in table.rows]))
    )


def _dated(table: Table) -> Table:
    """It is saved with the notebook, and stays when the kernel has gone."""
    return replace(table, caption=f"As of {time.strftime('%H:%M:%S')}: {table.caption}")
