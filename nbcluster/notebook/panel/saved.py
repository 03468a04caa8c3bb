"""The output that stands in for a widget in a saved notebook."""

import base64
import html
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nbcluster.client.run.album import Album
from nbcluster.client.run.record import RunRecord, Series
from nbcluster.notebook.panel import picture, saved_media
from nbcluster.notebook.panel.curves import MAX_CHARTS, Chart
from nbcluster.notebook.panel.status import headline
from nbcluster.protocol.events import Applied

MOST_LISTED = 20


def unfinished_output(panel_id: str, name: str, rejoin: str) -> dict[str, str]:
    """What is seen of a live panel that has no kernel. It claims nothing that could be stale."""
    text = f"{name} was in progress at {time.strftime('%H:%M on %Y-%m-%d')}."
    text += f" Only its kernel can show how it stands. {_way_back(rejoin)}"
    content = f"<div>{html.escape(text)}</div>{_rejoin_html(rejoin)}"
    return {"text/plain": f"{text}\n{rejoin}".strip(), "text/html": _host(panel_id, content)}


def final_output(
    record: RunRecord,
    curves: tuple[list[Chart], Mapping[str, Series]],
    album: Album,
    family: Sequence[str],
    panel_id: str,
    rejoin: str,
) -> tuple[dict[str, str], dict[str, Any]]:
    """`family` has a line for the run and for each of its parents and forks, if it has any."""
    charts, series = curves
    summary = headline(record, is_followed=bool(family))
    summary += "".join(f"\n{_last_values(chart, series)}" for chart in charts[:MAX_CHARTS])
    # The picture has no room for the labels of marks that lie close together.
    summary += "".join(
        f"\n  {m.label}, at epoch {m.epoch:.4g}" for m in record.marks[-MOST_LISTED:]
    )
    lines, more = saved_media.latest(album)
    summary += lines + "".join(f"\n{line}" for line in family)
    more = "".join(f"<div>{html.escape(line)}</div>" for line in family) + more
    if rejoin and (record.is_detached or not record.state.ended):
        summary += f"\n{_way_back(rejoin)}\n{rejoin}"
        more += f"<div>{_way_back(rejoin)}</div>{_rejoin_html(rejoin)}"
    return static_output(panel_id, summary, charts, series, record.marks, more)


def static_output(
    panel_id: str,
    summary: str,
    charts: list[Chart],
    series: Mapping[str, Series],
    marks: Sequence[Applied] = (),
    more_html: str = "",
) -> tuple[dict[str, str], dict[str, Any]]:
    """A MIME bundle that needs no kernel, and its metadata. `summary` begins with a headline.

    It leaves the widget out: JupyterLab prefers a widget to all else in a bundle, and with no
    kernel shows only an error. While the kernel lives, the panel covers <nbcluster-panel> instead.
    """
    data, metadata = {"text/plain": summary}, {}
    content = f"<div>{html.escape(summary.splitlines()[0])}</div>"
    if len(charts) > picture.MAX_CHARTS:
        content += f"<div>The first {picture.MAX_CHARTS} of {len(charts)} charts:</div>"
    if charts:
        png, width = picture.draw(charts, series, marks)
        data["image/png"] = base64.b64encode(png).decode()
        metadata["image/png"] = {"width": width}
        content += (
            f'<img src="data:image/png;base64,{data["image/png"]}" width="{width}" '
            f'alt="{html.escape(summary)}" style="max-width: 100%; height: auto">'
        )
    data["text/html"] = _host(panel_id, content + more_html)
    return data, metadata


def _host(panel_id: str, content: str) -> str:
    return f'<nbcluster-panel data-panel="{panel_id}">{content}</nbcluster-panel>'


def _way_back(rejoin: str) -> str:
    return (
        "If it has gone on, this rejoins it:"
        if rejoin
        else "If that has ended, run the cell again."
    )


def _rejoin_html(rejoin: str) -> str:
    """The JupyterLab extension adds a button that runs it."""
    return rejoin and f"<nbcluster-attach><pre>{html.escape(rejoin)}</pre></nbcluster-attach>"


def _last_values(chart: Chart, series: Mapping[str, Series]) -> str:
    last = [
        f"{name} {values[-1]:.4g}".strip()
        for name, key in chart.keys.items()
        if (values := series[key].values)
    ]
    return f"  {chart.title}: {', '.join(last)}"
