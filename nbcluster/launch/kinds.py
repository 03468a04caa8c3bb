"""The table of launchers. One is imported only when it is named."""

from importlib import import_module

from nbcluster.client.flags import suggestion
from nbcluster.launch.launcher import Launcher
from nbcluster.protocol.errors import ClusterError

# Each is `module.Class` in this package. A module imports its library only inside methods.
KINDS = {
    "ssh": "ssh.launcher.Ssh",
    "slurm": "slurm.launcher.Slurm",
    "kubernetes": "kubernetes.launcher.Kubernetes",
    "gke": "gcp.gke.Gke",
    "vertex": "gcp.vertex.Vertex",
}


def launcher_of(kind: object) -> type[Launcher]:
    if not (home := KINDS.get(str(kind).strip().lower())):
        raise ClusterError(f"Cannot start {kind!r}. {suggestion(str(kind), KINDS)}")
    module, name = home.rsplit(".", 1)
    found: type[Launcher] = getattr(import_module(f"nbcluster.launch.{module}"), name)
    return found
