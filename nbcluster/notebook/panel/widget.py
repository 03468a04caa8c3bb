"""The channel to the browser. labextension/src/panel/protocol.ts describes what it carries."""

from pathlib import Path

from anywidget import AnyWidget
from traitlets import Any, Unicode

from nbcluster.protocol.errors import ClusterError

BUNDLE = Path(__file__).parent / "static"


def frontend_is_built() -> bool:
    return (BUNDLE / "panel.js").is_file()


class PanelWidget(AnyWidget):
    """Its traits hold whole snapshots, so a reloaded page needs no replay."""

    _esm = Unicode().tag(sync=True)
    _css = Unicode().tag(sync=True)
    panel_id = Unicode().tag(sync=True)
    # A run's panel has a status; a comparison has runs; a sweep's has a sweep.
    sweep = Any().tag(sync=True)
    status = Any().tag(sync=True)
    runs = Any().tag(sync=True)
    curves = Any().tag(sync=True)

    def __init__(self, **traits: object) -> None:
        if not frontend_is_built():
            raise ClusterError(
                "nbcluster was installed without its panel. Install it again with "
                "SKIP_JUPYTER_BUILDER unset, or run `make setup` in a checkout."
            )
        super().__init__(
            _esm=(BUNDLE / "panel.js").read_text("utf-8"),
            _css=(BUNDLE / "panel.css").read_text("utf-8"),
            **traits,
        )
