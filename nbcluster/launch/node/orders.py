"""What a launcher tells a node that it starts.

A node of another release must be able to read it, so that connecting can say which to upgrade.
"""

import base64
from typing import Any

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from distributed import Security

from nbcluster.client.connect.cluster_file import ClusterFile

MODULE = "nbcluster.launch.node"
# What it prints, among whatever else a login script does.
READY = "nbcluster awaits its orders"


class Keys(msgspec.Struct, frozen=True):
    """One self-signed pair for every role, made for one launch."""

    certificate: str
    key: str

    @classmethod
    def temporary(cls) -> "Keys":
        made: Any = ClusterFile.create("", "").security()
        return cls(made.tls_ca_file, made.tls_worker_key)

    @classmethod
    def unpack(cls, text: str) -> "Keys":
        return msgspec.json.decode(base64.b64decode(text), type=cls)

    def pack(self) -> str:
        """For an environment variable."""
        return base64.b64encode(msgspec.json.encode(self)).decode()

    def cluster_file(self, address: str) -> ClusterFile:
        key: Any = serialization.load_pem_private_key(self.key.encode(), None)
        certificate = x509.load_pem_x509_certificate(self.certificate.encode())
        return ClusterFile(address, address, certificate, key)

    def security(self) -> Security:
        pairs: dict[str, str] = {}
        for role in ("client", "scheduler", "worker"):
            pairs |= {f"tls_{role}_cert": self.certificate, f"tls_{role}_key": self.key}
        return Security(require_encryption=True, tls_ca_file=self.certificate, **pairs)

    def __repr__(self) -> str:
        return "Keys(...)"


class BeScheduler(msgspec.Struct, frozen=True, tag=True):
    keys: Keys
    time: int
    idle: int
    # It listens on `interface`, else where SSH reached it, else on the default route's address.
    interface: str | None
    at_ssh_address: bool = False
    port: int = 0
    # What it runs and deletes in the end, since the kernel may be gone by then.
    last_command: tuple[str, ...] = ()
    folder: str | None = None


class BeWorker(msgspec.Struct, frozen=True, tag=True):
    keys: Keys
    scheduler: str
    name: str
    interface: str | None


def line_of(orders: BeScheduler | BeWorker) -> str:
    return msgspec.json.encode(orders).decode() + "\n"
