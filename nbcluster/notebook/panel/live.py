"""What every live panel does: show itself, send at a bounded rate, and leave a picture behind."""

import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from IPython.display import DisplayHandle

from nbcluster.client.run.record import Series
from nbcluster.notebook.panel import curves, outputs
from nbcluster.notebook.panel.terminal import screen_text
from nbcluster.notebook.panel.widget import PanelWidget
from nbcluster.protocol.errors import ClusterError

CURVES_SECONDS = 0.25
# Jupyter drops output beyond 1 MB a second, and the cell's own output counts too.
CURVES_BYTES_PER_SECOND = 200_000
# Thinning long series may take this share of the kernel's time.
CURVES_TIME_SHARE = 0.05


class LivePanel(ABC):
    _closed = False

    def __init__(self, name: str, lock: threading.RLock, **traits: object) -> None:
        self._name = name
        # JupyterLab sends messages through a subshell, which is another thread.
        self._lock = lock
        self._display: DisplayHandle | None = None
        self._curves_due = 0.0
        self.widget = PanelWidget(
            panel_id=uuid.uuid4().hex, curves=curves.snapshot([], {}), **traits
        )
        self.widget.on_msg(self._on_message)

    def show(self) -> None:
        """Display the panel in the current cell."""
        data, metadata = self.widget._repr_mimebundle_() or ({}, {})
        data["text/plain"] = f"{self._name}: this live panel needs its kernel"
        metadata["nbcluster"] = {"live_panel": self.widget.panel_id}
        self._display = DisplayHandle()
        self._display.display(data, metadata=metadata, raw=True)
        outputs.keep_live(self.widget.panel_id, data, metadata)

    def close(self) -> None:
        """Send the final state, and leave an output that also shows with no kernel."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._send_status()
            self._send_curves()
            if self._display:
                data, metadata = self._final_output()
                self._display.update(data, metadata=metadata, raw=True)
                outputs.keep_final(self.widget.panel_id, data, metadata)

    @abstractmethod
    def _send_status(self) -> None: ...

    @abstractmethod
    def _charts(self) -> tuple[list[curves.Chart], Mapping[str, Series]]: ...

    @abstractmethod
    def _final_output(self) -> tuple[dict[str, str], dict[str, Any]]: ...

    @abstractmethod
    def _answer(self, message: dict[str, Any]) -> None: ...

    def _send_curves(self) -> None:
        started = time.monotonic()
        self.widget.curves = snapshot = curves.snapshot(*self._charts())
        self._curves_due = started + max(
            CURVES_SECONDS,
            len(snapshot["points"]) / CURVES_BYTES_PER_SECOND,
            (time.monotonic() - started) / CURVES_TIME_SHARE,
        )

    def _send_logs(self, number: int, read: Callable[[], str]) -> None:
        try:
            text = screen_text(read())
        except ClusterError as error:
            text = str(error)
        self.widget.send({"type": "logs", "rank": number, "text": text})

    def _on_message(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        match message:
            case {"type": "detail", "title": str(title), "window": [low, high]}:
                with self._lock:
                    reply = curves.detail(*self._charts(), title, (low, high))
                self.widget.send(*reply)
            case _:
                self._answer(message)
