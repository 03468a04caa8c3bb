"""The ways between a panel and the page. labextension/src/panel/protocol.ts says what they carry.

The JupyterLab extension draws panels itself, over its own comm. Any other front end gets a widget.
"""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython

if TYPE_CHECKING:
    from nbcluster.notebook.panel.widget import PanelWidget

BUNDLE = Path(__file__).parent / "static"
# The extension comes with Jupyter's server, which may have another release than the kernel.
PROTOCOL = 1
LIVE_MIME = f"application/vnd.nbcluster.panel.v{PROTOCOL}+json"
# Of panels that have ended. An older one is left with its picture.
MOST_KEPT = 50

Message = dict[str, Any]
Post = Callable[[Message, Sequence[bytes]], None]

# By panel, oldest first.
channels: dict[str, "Channel"] = {}
_extension: Post | None = None


def frontend_is_built() -> bool:
    return (BUNDLE / "panel.js").is_file()


def use_extension(post: Post) -> None:
    global _extension
    _extension = post


def deliver(message: Message) -> None:
    """From the page, by either way."""
    if channel := channels.get(message.get("panel", "")):
        channel.receive(message)


def forget_cell(_info: object = None) -> None:
    """A cell that runs again has no use for its old panels."""
    cell, request = _current_cell()
    for channel in list(channels.values()):
        if cell and channel.cell == cell and channel.request != request:
            channel.close()


def _current_cell() -> tuple[str | None, str | None]:
    """Its id, where the front end gives one, and that of this execution."""
    kernel: Any = getattr(get_ipython(), "kernel", None)
    request = kernel.get_parent("shell") if hasattr(kernel, "get_parent") else {}
    return request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")


class Channel:
    def __init__(self, receive: Callable[[Message], None]) -> None:
        self.id, self.receive = uuid.uuid4().hex, receive
        self.cell, self.request = _current_cell()
        self.has_ended = False
        self._widget: PanelWidget | None = None

    def open(self, fallback: str) -> None:
        """A widget shows the text `fallback` until it hears from the kernel."""
        if self.id in channels:
            return
        for old in [each for each in list(channels.values()) if each.has_ended][:-MOST_KEPT]:
            old.close()
        channels[self.id] = self
        if _extension is None:
            # Here, because the extension never needs the widget libraries.
            from nbcluster.notebook.panel.widget import PanelWidget

            self._widget = PanelWidget(BUNDLE, self.id, fallback, deliver)

    def live_bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each front end shows the best of these that it knows."""
        data, metadata = self._widget.bundle() if self._widget else ({}, {})
        return data | {LIVE_MIME: {"panel": self.id}}, metadata

    def post(self, message: Message, buffers: Sequence[bytes] = ()) -> None:
        if self.id in channels:
            for post in filter(None, (_extension, self._widget and self._widget.post)):
                post(message | {"panel": self.id}, buffers)

    def close(self) -> None:
        if channels.pop(self.id, None) and self._widget:
            self._widget.close()
