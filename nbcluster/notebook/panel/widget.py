"""The panel as a widget, for a front end without the JupyterLab extension."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from anywidget import AnyWidget
from ipywidgets import Widget
from traitlets import Unicode

from nbcluster.notebook import inbox

Message = dict[str, Any]


class _Carrier(Widget):
    """One for the kernel: it holds the panel's code, and carries every panel's messages.

    It is no anywidget, since one that takes 2 s to load drops all of its messages from then on.
    """

    _model_name = Unicode("WidgetModel").tag(sync=True)
    _model_module = Unicode("@jupyter-widgets/base").tag(sync=True)
    code = Unicode().tag(sync=True)
    css = Unicode().tag(sync=True)


@cache
def _carrier(bundle: Path, deliver: Callable[[Message], None]) -> _Carrier:
    code, css = ((bundle / f"panel.{kind}").read_text("utf-8") for kind in ("js", "css"))
    carrier = _Carrier(code=code, css=css)
    carrier.on_msg(lambda _widget, content, _buffers: deliver(content))
    inbox.listeners[carrier.model_id] = carrier._handle_msg  # noqa: SLF001
    return carrier


class PanelWidget(AnyWidget):
    """Where a panel is drawn. Its state is small and never changes."""

    _esm = Unicode().tag(sync=True)
    carrier = Unicode().tag(sync=True)
    panel_id = Unicode().tag(sync=True)
    fallback = Unicode().tag(sync=True)

    def __init__(
        self, bundle: Path, panel_id: str, fallback: str, deliver: Callable[[Message], None]
    ) -> None:
        self._carrier = _carrier(bundle, deliver)
        super().__init__(
            _esm=(bundle / "loader.js").read_text("utf-8"),
            carrier=self._carrier.model_id,
            panel_id=panel_id,
            fallback=fallback,
        )

    def bundle(self) -> tuple[Message, Message]:
        data, metadata = self._repr_mimebundle_() or ({}, {})
        return data, metadata

    def post(self, message: Message, buffers: Sequence[bytes]) -> None:
        self._carrier.send(message, list(buffers))

    def close(self) -> None:
        if self.comm:
            self.layout.close()
        super().close()
