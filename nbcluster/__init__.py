"""Run a notebook cell on many machines: `%load_ext nbcluster`, then `%%cluster`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbcluster.incell import epochs, rank, world_size
from nbcluster.protocol.errors import ClusterError, ClusterWarning, RemoteError

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbcluster.client.cluster import Cluster
    from nbcluster.client.connecting import connect, current
    from nbcluster.client.run.handle import Run
    from nbcluster.client.stored.handle import StoredRun, load
    from nbcluster.client.sweep.handle import Sweep, Trial
    from nbcluster.launch.starting import start

__all__ = [
    "Cluster",
    "ClusterError",
    "ClusterWarning",
    "RemoteError",
    "Run",
    "StoredRun",
    "Sweep",
    "Trial",
    "connect",
    "current",
    "epochs",
    "load",
    "rank",
    "start",
    "world_size",
]

# Loaded on first use, so that importing nbcluster costs neither Dask nor IPython.
_HOMES = {
    "Cluster": "client.cluster",
    "Run": "client.run.handle",
    "StoredRun": "client.stored.handle",
    "Sweep": "client.sweep.handle",
    "Trial": "client.sweep.handle",
    "connect": "client.connecting",
    "current": "client.connecting",
    "load": "client.stored.handle",
    "start": "launch.starting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbcluster' has no attribute {name!r}")
    return getattr(import_module(f"nbcluster.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(ipython: "InteractiveShell") -> None:
    import_module("nbcluster.notebook.magics.extension").load(ipython)
