"""Feeds a run's events to the widget, and answers the widget's messages."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nbcluster.client.run.album import Album
from nbcluster.client.run.handle import Run
from nbcluster.client.run.record import Series
from nbcluster.notebook.forks.choice import Choice
from nbcluster.notebook.panel import curves, gallery, lingering, saved, status
from nbcluster.notebook.panel.branch import Branch
from nbcluster.notebook.panel.channel import channels
from nbcluster.notebook.panel.clicks import give_control
from nbcluster.notebook.panel.family import Family
from nbcluster.notebook.panel.live import LivePanel
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import (
    Answered,
    Applied,
    Asked,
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

    def __init__(
        self,
        name: str,
        run: Run,
        rejoin: str = "",
        album: Album | None = None,
        choice: Choice | None = None,
    ) -> None:
        self._run, self._album = run, Album() if album is None else album
        self._branch = Branch(name, choice.run.forked_at if choice else 0)
        self._record, self._choice = self._branch.record, choice
        self._family = Family(choice, self._branch) if choice else None
        # What the saved output says of the family.
        self._saved_lines: list[str] = []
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
            self._curves_changed |= bool(self._family and self._family.catch_up())
            now = time.monotonic()
            if now >= self._status_due:
                self._send_status()
            if self._curves_changed and now >= self._curves_due:
                self._curves_changed = False
                self._send_curves()

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                super().close()
                if self._family:
                    lingering.keep_polling(self._linger)

    def _linger(self) -> bool:
        """After the cell, for forks. Returns whether the panel is still shown."""
        assert self._family
        assert self._choice
        if self.channel.id not in channels:
            self._choice.cancel()
            return False
        with self._lock:
            if not self._family.is_alone:
                # However many panels come later, the user may want to pick another model.
                self.channel.has_ended = False
                self._choice.poll()
                # The cell may have ended with a fork, before its own run.
                self.update(self._choice.run.events_from(self._branch.seen))
                if not self._family.is_active and self._family.saved_lines() != self._saved_lines:
                    self._save()
        return True

    def _is_at_rest(self) -> bool:
        return self._closed and not (self._family and self._family.is_active)

    def _apply(self, event: Event) -> None:
        self._branch.apply(event)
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
            case Asked() | Answered():
                self._status_due = 0

    def _status(self) -> dict[str, Any]:
        return status.describe(self._record) | {
            "refusal": "" if self._is_at_rest() else self._refusal,
            "output_count": self._output_count,
            "media": gallery.describe(self._album),
            "family": self._family and self._family.describe(),
        }

    def _charts(self) -> tuple[list[curves.Chart], Mapping[str, Series]]:
        if self._family:
            return self._family.charts()
        return curves.group(self._record.series), self._record.series

    def _final_output(self) -> tuple[dict[str, str], dict[str, Any]]:
        self._saved_lines = lines = self._family.saved_lines() if self._family else []
        parts = self._record, self._charts(), self._album, lines
        return saved.final_output(*parts, self.channel.id, self._rejoin)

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
            case _ if self._family:
                with self._lock:
                    if reply := self._family.answer(message):
                        self.channel.post(reply)
                    self._send_status()

    def _refuse(self, reason: str) -> None:
        with self._lock:
            self._refusal = reason
            self._send_status()
