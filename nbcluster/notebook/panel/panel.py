"""Feeds a run's events to the widget at a bounded rate, and answers the widget's requests."""

import threading
import time
import uuid
from collections.abc import Sequence
from typing import Any

from IPython.display import DisplayHandle

from nbcluster.client.record import RunRecord
from nbcluster.notebook.panel import curves, outputs, saved, status
from nbcluster.notebook.panel.terminal import screen_text
from nbcluster.notebook.panel.widget import PanelWidget
from nbcluster.notebook.steering import Controls, apply_request
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import (
    Event,
    Formed,
    Notice,
    Output,
    Queued,
    Refused,
    Scalars,
    State,
    StateChanged,
    Steered,
)

STATUS_SECONDS = 0.2
CURVES_SECONDS = 0.25
# Jupyter drops output beyond 1 MB a second, and the cell's own output counts too.
CURVES_BYTES_PER_SECOND = 200_000
# Thinning long series may take this share of the kernel's time.
CURVES_TIME_SHARE = 0.05


class Panel:
    """One run's live charts, ranks and controls."""

    def __init__(self, name: str, run: Controls, *, controls_work: bool = True) -> None:
        self._run = run
        self._controls_work = controls_work
        self._record = RunRecord(name)
        self._display: DisplayHandle | None = None
        self._closed = False
        self._refusal = self._notice = ""
        self._output_count = 0
        self._curves_changed = False
        self._status_due = self._curves_due = 0.0
        # JupyterLab sends requests through a subshell, which is another thread.
        self._lock = threading.Lock()
        self.widget = PanelWidget(
            panel_id=uuid.uuid4().hex, status=self._status(), curves=self._curves()
        )
        self.widget.on_msg(self._answer)

    def show(self) -> None:
        """Display the panel in the current cell."""
        data, metadata = self.widget._repr_mimebundle_() or ({}, {})
        data["text/plain"] = f"{self._record.name}: this live panel needs its kernel"
        metadata["nbcluster"] = {"live_panel": self.widget.panel_id}
        self._display = DisplayHandle()
        self._display.display(data, metadata=metadata, raw=True)
        outputs.keep_live(self.widget.panel_id, data, metadata)

    def update(self, events: Sequence[Event]) -> None:
        """Take in new events. Call it also with none, so that what was held back gets sent."""
        with self._lock:
            for event in events:
                self._apply(event)
            now = time.monotonic()
            if now >= self._status_due:
                self._send_status()
            if self._curves_changed and now >= self._curves_due:
                self._send_curves()

    def close(self) -> None:
        """Send the final state, and leave an output that also shows with no kernel."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._refusal = ""
            self._send_status()
            self._send_curves()
            if self._display:
                data, metadata = saved.final_output(self._record, self.widget.panel_id)
                self._display.update(data, metadata=metadata, raw=True)
                outputs.keep_final(self.widget.panel_id, data, metadata)

    def _apply(self, event: Event) -> None:
        self._record.apply(event)
        match event:
            case Scalars():
                self._curves_changed = True
            case Output():
                self._output_count += 1
            case Refused(reason):
                self._refusal = reason
                self._status_due = 0
            case Notice(text):
                self._notice = text
                self._status_due = 0
            case StateChanged() | Steered() | Queued() | Formed():
                self._status_due = 0

    def _status(self) -> dict[str, Any]:
        return status.describe(self._record) | {
            "closed": self._closed,
            "controls_work": self._controls_work,
            "refusal": self._refusal,
            # A background run's notices are otherwise not said until the next cell.
            "recovery": self._notice if self._record.state is State.RECOVERING else "",
            "output_count": self._output_count,
        }

    def _curves(self) -> dict[str, Any]:
        return curves.snapshot(curves.group(self._record.series), self._record.series)

    def _send_status(self) -> None:
        # Traits send nothing when the value is unchanged.
        self.widget.status = self._status()
        self._status_due = time.monotonic() + STATUS_SECONDS

    def _send_curves(self) -> None:
        started = time.monotonic()
        self.widget.curves = snapshot = self._curves()
        self._curves_changed = False
        self._curves_due = started + max(
            CURVES_SECONDS,
            len(snapshot["points"]) / CURVES_BYTES_PER_SECOND,
            (time.monotonic() - started) / CURVES_TIME_SHARE,
        )

    def _answer(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        match request:
            case {"type": "detail", "title": str(title), "window": [low, high]}:
                self._send_detail(title, (low, high))
            case {"type": "logs", "rank": int(rank)}:
                self._send_logs(rank)
            case {"type": "control" | "set"}:
                self._refuse("")
                try:
                    apply_request(self._run, request)
                except ClusterError as error:
                    self._refuse(str(error))

    def _refuse(self, reason: str) -> None:
        with self._lock:
            self._refusal = reason
            self._send_status()

    def _send_detail(self, title: str, window: tuple[float, float]) -> None:
        with self._lock:
            series = self._record.series
            reply = curves.detail(curves.group(series), series, title, window)
        self.widget.send(*reply)

    def _send_logs(self, rank: int) -> None:
        try:
            text = screen_text(self._run.logs(rank))
        except ClusterError as error:
            text = str(error)
        self.widget.send({"type": "logs", "rank": rank, "text": text})
