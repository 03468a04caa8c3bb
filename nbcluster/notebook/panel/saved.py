"""The output that stands in for a widget in a saved notebook."""

import base64
import html
from collections.abc import Mapping, Sequence
from typing import Any

from nbcluster.client.run.record import RunRecord, Series
from nbcluster.notebook.panel import picture
from nbcluster.notebook.panel.curves import MAX_CHARTS, Chart, group
from nbcluster.notebook.panel.status import headline
from nbcluster.protocol.events import Applied


def final_output(record: RunRecord, panel_id: str) -> tuple[dict[str, str], dict[str, Any]]:
    charts = group(record.series)
    summary = "\n".join([headline(record), *(_last_values(c, record) for c in charts[:MAX_CHARTS])])
    return static_output(panel_id, summary, charts, record.series, record.marks)


def static_output(
    panel_id: str,
    summary: str,
    charts: list[Chart],
    series: Mapping[str, Series],
    marks: Sequence[Applied] = (),
    table_html: str = "",
) -> tuple[dict[str, str], dict[str, Any]]:
    """A MIME bundle that needs no kernel, and its metadata. `summary` begins with a headline.

    It leaves the widget out: JupyterLab prefers a widget to all else in a bundle, and with no
    kernel shows only an error. While the widget lives, it takes over <nbcluster-panel> instead.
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
    content += table_html
    data["text/html"] = f'<nbcluster-panel data-panel="{panel_id}">{content}</nbcluster-panel>'
    return data, metadata


def _last_values(chart: Chart, record: RunRecord) -> str:
    last = [
        f"{name} {values[-1]:.4g}".strip()
        for name, key in chart.keys.items()
        if (values := record.series[key].values)
    ]
    return f"  {chart.title}: {', '.join(last)}"
