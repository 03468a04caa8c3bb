"""The inline panel that shows and controls a run. Its frontend is in labextension/src/panel."""

from nbcluster.notebook.panel.panel import Panel
from nbcluster.notebook.panel.widget import frontend_is_built

__all__ = ["Panel", "frontend_is_built"]
