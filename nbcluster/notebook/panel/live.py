"""What every live panel does: show itself, send at a bounded rate, and leave a picture behind."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from IPython.display import DisplayHandle

from nbcluster.client.run.record import Series
from nbcluster.notebook.panel import curves, saved
from nbcluster.notebook.panel.channel import Channel
from nbcluster.notebook.panel.terminal import screen_text
from nbcluster.protocol.errors import ClusterError

CURVES_SECONDS = 0.25
# Jupyter drops output beyond 1 MB a second, and the cell's own output counts too.
CURVES_BYTES_PER_SECOND = 200_000
# Thinning long series may take this share of the kernel's time.
CURVES_TIME_SHARE = 0.05
# A status is repeated, so that a page can tell a quiet run from a kernel that has gone.
REPEAT_SECONDS = 1.0

Bundle = tuple[dict[str, Any], dict[str, Any]]


class LivePanel(ABC):
    """Every message holds whole snapshots, so a page that missed some needs no replay."""

    kind: str

    def __init__(self, name: str, lock: threading.RLock, rejoin: str = "") -> None:
        self._name, self._rejoin = name, rejoin
        # The page's messages come in another thread.
        self._lock = lock
        self._display: DisplayHandle | None = None
        self._closed = False
        self._curves_due = self._repeat_due = 0.0
        self._curves_number = 0
        self.channel = Channel(self._on_message)
        self.status, self.curves = self._whole_status(), curves.snapshot([], {})

    def show(self) -> None:
        """Display the panel in the current cell."""
        with self._lock:
            data, metadata = self._final_output() if self._closed else self._live_output()
            self.channel.open(data["text/plain"])
            if not self._closed:
                live, metadata = self.channel.live_bundle()
                data = live | data
            self._post_state(with_curves=True)
            self._display = DisplayHandle()
            self._display.display(data, metadata=metadata, raw=True)

    def close(self) -> None:
        """Send the final state, and leave an output that also shows with no kernel."""
        with self._lock:
            if self._closed:
                return
            self._closed = self.channel.has_ended = True
            self._send_status()
            self._send_curves()
            self._save()

    @abstractmethod
    def _status(self) -> dict[str, Any]: ...

    @abstractmethod
    def _charts(self) -> tuple[list[curves.Chart], Mapping[str, Series]]: ...

    @abstractmethod
    def _final_output(self) -> Bundle: ...

    @abstractmethod
    def _answer(self, message: dict[str, Any]) -> None: ...

    def _live_output(self) -> Bundle:
        return saved.unfinished_output(self.channel.id, self._name, self._rejoin), {}

    def _save(self) -> None:
        if self._display:
            data, metadata = self._final_output()
            self._display.update(data, metadata=metadata, raw=True)

    def _is_at_rest(self) -> bool:
        """It then sends only changes, and a page does not doubt it for its silence."""
        return self._closed

    def _whole_status(self) -> dict[str, Any]:
        return self._status() | {"closed": self._is_at_rest(), "rejoin": self._rejoin}

    def _send_status(self) -> None:
        before, self.status = self.status, self._whole_status()
        is_due = not self.status["closed"] and time.monotonic() >= self._repeat_due
        if self.status != before or is_due:
            self._post_state(with_curves=False)

    def _send_curves(self) -> None:
        started = time.monotonic()
        self.curves = curves.snapshot(*self._charts())
        self._curves_number += 1
        self._post_state(with_curves=True)
        self._curves_due = started + max(
            CURVES_SECONDS,
            len(self.curves["points"]) / CURVES_BYTES_PER_SECOND,
            (time.monotonic() - started) / CURVES_TIME_SHARE,
        )

    def _post_state(self, *, with_curves: bool) -> None:
        self._repeat_due = time.monotonic() + REPEAT_SECONDS
        state = {"type": "panel", "kind": self.kind, "status": self.status}
        index = {key: value for key, value in self.curves.items() if key != "points"}
        self.channel.post(
            state | {"number": self._curves_number, "curves": index if with_curves else None},
            [self.curves["points"]] if with_curves and self.curves["points"] else [],
        )

    def _send_logs(self, number: int, read: Callable[[], str]) -> None:
        try:
            text = screen_text(read())
        except ClusterError as error:
            text = str(error)
        self.channel.post({"type": "logs", "rank": number, "text": text})

    def _on_message(self, message: dict[str, Any]) -> None:
        match message:
            case {"type": "sync", "number": number}:
                with self._lock:
                    self._post_state(with_curves=number != self._curves_number)
            case {"type": "detail", "title": str(title), "window": [low, high]}:
                with self._lock:
                    reply = curves.detail(*self._charts(), title, (low, high))
                self.channel.post(*reply)
            case {"type": "media" | "in_force"}:
                self._answer(message)
            case _:
                self.channel.post({"type": "taken"})
                self._answer(message)
