"""Each cell's panel output, for a page that missed it.

JupyterLab forgets a cell's execution when the page is reloaded, and drops its later output.
"""

from dataclasses import dataclass
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo

MOST_KEPT = 50


@dataclass
class PanelOutput:
    cell: str
    data: dict[str, Any]
    metadata: dict[str, Any]
    final: bool = False


# By panel, oldest first.
by_panel: dict[str, PanelOutput] = {}


def keep_live(panel_id: str, data: dict[str, Any], metadata: dict[str, Any]) -> None:
    kernel = getattr(get_ipython(), "kernel", None)
    if kernel and (cell := kernel.get_parent().get("metadata", {}).get("cellId")):
        by_panel[panel_id] = PanelOutput(cell, data, metadata)
        for old in list(by_panel)[:-MOST_KEPT]:
            del by_panel[old]


def keep_final(panel_id: str, data: dict[str, Any], metadata: dict[str, Any]) -> None:
    if live := by_panel.get(panel_id):
        by_panel[panel_id] = PanelOutput(live.cell, data, metadata, final=True)


def forget_cell(info: ExecutionInfo) -> None:
    """A cell that runs again has no use for its old panel."""
    for panel_id in [key for key, output in by_panel.items() if output.cell == info.cell_id]:
        del by_panel[panel_id]
