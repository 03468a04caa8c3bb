"""A launch's folder of keys and logs, and the process that a new kernel can rejoin through."""

import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from distributed import Security

from nbcluster.client.connect.sidecar import Sidecar, end
from nbcluster.launch.node.orders import MODULE, BeScheduler, Keys, line_of
from nbcluster.protocol.errors import ClusterError

FOLDER = "~/.cache/nbcluster"
# A scheduler's address, and the keys to it.
Contact = tuple[str, Security | None]

logger = logging.getLogger(__name__)


class LaunchFolder:
    """Its name is the launch's. Nothing is written before `make`."""

    def __init__(self, parent: str = FOLDER) -> None:
        self.name = f"nbcluster-{uuid.uuid4().hex[:8]}"
        self.path = Path(os.path.expandvars(parent)).expanduser().absolute() / self.name
        self.cluster_file = self.path / "cluster.json"
        self.sidecar: Sidecar | None = None
        self.contact: Contact | None = None

    def make(
        self, fix: str = "Set HOME to a folder that you can write to.", *pem_files: str
    ) -> None:
        """`pem_files` get the certificate and the key, for a worker that reads them from files."""
        self.keys = Keys.temporary()
        try:
            self.path.mkdir(mode=0o700, parents=True)
            for name, pem in zip(pem_files, (self.keys.certificate, self.keys.key), strict=False):
                (self.path / name).touch(mode=0o600)
                (self.path / name).write_text(pem)
        except OSError as error:
            raise ClusterError(f"Cannot write to {self.path}: {error.strerror}. {fix}") from None

    def start_scheduler(self, env: dict[str, str] | None = None, **orders: Any) -> str:
        line = line_of(BeScheduler(self.keys, folder=str(self.path), **orders))
        return self.start("scheduler", MODULE, line, env)

    def start(self, role: str, module: str, line: str, env: dict[str, str] | None = None) -> str:
        """A process that outlives a dead kernel. The cluster file leads to it."""
        self.sidecar = Sidecar([module], log := self.path / f"{role}.log", line, env=env)
        address = self.sidecar.await_address(role)
        logger.info("Started the %s at %s. Its log is %s", role, address, log)
        self.keys.cluster_file(address).write(self.cluster_file)
        self.contact = address, self.keys.security()
        return address

    def close(self) -> None:
        end([self.sidecar])
        shutil.rmtree(self.path, ignore_errors=True)
