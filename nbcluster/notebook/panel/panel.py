"""Feeds a run's events to the widget, and answers the widget's messages."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nbcluster.client.run.album import Album
from nbcluster.client.run.handle import Run
from nbcluster.client.run.record import RunRecord, Series
from nbcluster.notebook.panel import curves, gallery, saved, status
from nbcluster.notebook.panel.clicks import give_control
from nbcluster.notebook.panel.live import LivePanel
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import (
    Applied,
    Ended,
    Event,
    Formed,
    Notice,
    Output,
    Queued,
    Refused,
    Scalars,
    StateChanged,
)

STATUS_SECONDS = 0.2


class Panel(LivePanel):
    """One run's live charts, ranks and controls."""

    kind = "run"

    def __init__(self, name: str, run: Run, rejoin: str = "", album: Album | None = None) -> None:
        self._run, self._album = run, Album() if album is None else album
        self._record = RunRecord(name)
        self._refusal = ""
        self._output_count = 0
        self._curves_changed = False
        self._status_due = 0.0
        super().__init__(name, threading.RLock(), rejoin)

    def update(self, events: Sequence[Event]) -> None:
        """Take in new events. Call it also with none, so that what was held back gets sent."""
        with self._lock:
            for event in events:
                self._apply(event)
            now = time.monotonic()
            if now >= self._status_due:
                self._send_status()
            if self._curves_changed and now >= self._curves_due:
                self._curves_changed = False
                self._send_curves()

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
            case StateChanged() | Applied() | Queued() | Formed() | Notice() | Ended():
                self._status_due = 0

    def _status(self) -> dict[str, Any]:
        return status.describe(self._record) | {
            "refusal": "" if self._closed else self._refusal,
            "output_count": self._output_count,
            "media": gallery.describe(self._album),
        }

    def _charts(self) -> tuple[list[curves.Chart], Mapping[str, Series]]:
        return curves.group(self._record.series), self._record.series

    def _final_output(self) -> tuple[dict[str, str], dict[str, Any]]:
        return saved.final_output(self._record, self._album, self.channel.id, self._rejoin)

    def _send_status(self) -> None:
        super()._send_status()
        self._status_due = time.monotonic() + STATUS_SECONDS

    def _answer(self, message: dict[str, Any]) -> None:
        match message:
            case {"type": "logs", "rank": int(rank)}:
                self._send_logs(rank, lambda: self._run.logs(rank))
            case {"type": "media"}:
                self.channel.post(*gallery.answer(self._album, message))
            case {"type": "control" | "set"}:
                self._refuse("")
                try:
                    give_control(self._run, message)
                except ClusterError as error:
                    self._refuse(str(error))

    def _refuse(self, reason: str) -> None:
        with self._lock:
            self._refusal = reason
            self._send_status()
