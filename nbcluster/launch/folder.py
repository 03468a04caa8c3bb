"""A launch's folder of keys and logs, and the process that a new kernel can rejoin through."""

import logging
from pathlib import Path

from nbcluster.client.connect.sidecar import Sidecar, end
from nbcluster.launch.node.orders import Keys
from nbcluster.protocol.errors import ClusterError

FOLDER = "~/.cache/nbcluster"
CLUSTER_FILE = "cluster.json"

logger = logging.getLogger(__name__)


def private_folder(name: str) -> Path:
    folder = Path(FOLDER, name).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise ClusterError(
            f"Cannot make {folder}, for this launch's key: {error.strerror}. Set HOME to a folder "
            "that you can write to."
        ) from None
    return folder


def start_sidecar(
    role: str, module: str, orders: str, folder: Path, keys: Keys, env: dict[str, str] | None = None
) -> Sidecar:
    """It outlives a dead kernel, and the folder's cluster file leads to it."""
    sidecar = Sidecar([module], log := folder / f"{role}.log", orders, env=env)
    try:
        keys.cluster_file(sidecar.await_address(role)).write(folder / CLUSTER_FILE)
    except ClusterError:
        end([sidecar])
        raise
    logger.info("Started the %s at %s. Its log is %s", role, sidecar.address, log)
    return sidecar
