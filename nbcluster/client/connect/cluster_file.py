"""The file that `nbcluster serve` writes: a scheduler's address, and the one key to it."""

import base64
import datetime
import json
import os
import re
import ssl
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security

from nbcluster.client.flags import suggestion
from nbcluster.protocol.errors import ClusterError

FORMAT = 1
FORMAT_FIELD = "nbcluster-format"
# Dask's scheduler files list every worker.
LARGEST_BYTES = 16 * 2**20
VALID_FOR = datetime.timedelta(days=3650)
# Classroom machines' clocks are often wrong. Dask's own temporary certificates allow for none.
CLOCK_ERROR = datetime.timedelta(days=30)

_ADDRESS = re.compile(r"tls://[\w.:%\[\]-]+:\d{1,5}")
_WRITERS = "`nbcluster serve` and `dask scheduler --scheduler-file FILE` write such files."
_KEY_FORM = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()


class _FileSecurity(Security):
    def __reduce__(self) -> NoReturn:
        # A cell that names it would put the key into the workers' caches.
        raise TypeError("a cluster file's key stays in the notebook")


@dataclass(frozen=True)
class ClusterFile:
    """The scheduler, workers and notebooks all show this certificate, and trust no other."""

    address: str
    # Where the scheduler listens, which differs behind a router or a tunnel.
    listen: str
    certificate: x509.Certificate = field(repr=False)
    # The object, and never its bytes, so that no debugger or verbose traceback shows it.
    key: ec.EllipticCurvePrivateKey = field(repr=False, compare=False)

    @classmethod
    def create(cls, address: str, listen: str) -> "ClusterFile":
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "nbcluster")])
        now = datetime.datetime.now(datetime.UTC)
        certificate = x509.CertificateBuilder(
            name,
            name,
            key.public_key(),
            x509.random_serial_number(),
            now - CLOCK_ERROR,
            now + VALID_FOR,
        ).sign(key, hashes.SHA256())
        return cls(address, listen, certificate, key)

    def security(self) -> Security:
        pem = serialization.Encoding.PEM
        certificate = self.certificate.public_bytes(pem).decode()
        key = self.key.private_bytes(pem, *_KEY_FORM).decode()
        roles = ("client", "scheduler", "worker")
        return _FileSecurity(  # type: ignore[no-untyped-call]
            require_encryption=True,
            tls_ca_file=certificate,
            # All three, so that Dask settings meant for another cluster do not apply.
            tls_ciphers=None,
            tls_min_version=ssl.TLSVersion.TLSv1_3,
            tls_max_version=None,
            **{f"tls_{role}_cert": certificate for role in roles},
            **{f"tls_{role}_key": key for role in roles},
        )

    def write(self, path: Path) -> None:
        """Whole or not at all, and never readable by anyone else."""
        der = serialization.Encoding.DER
        fields = {
            FORMAT_FIELD: FORMAT,
            "address": self.address,
            "listen": self.listen,
            "certificate": base64.b64encode(self.certificate.public_bytes(der)).decode(),
            "key": base64.b64encode(self.key.private_bytes(der, *_KEY_FORM)).decode(),
        }
        try:
            with tempfile.TemporaryDirectory(prefix=".nbcluster-", dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.touch(0o600)
                draft.write_text(json.dumps(fields, indent=2) + "\n")
                draft.replace(path)
        except OSError as error:
            raise ClusterError(f"Cannot write {path}: {error.strerror}.") from None


def read_cluster_file(path: Path) -> ClusterFile:
    found = read_target(path)
    if isinstance(found, str):
        raise ClusterError(
            f"{path} is one of Dask's scheduler files, not a cluster file from `nbcluster serve`."
        )
    return found


def looks_like_cluster_file(path: Path) -> bool:
    """Quick enough to ask of every file that a cell names."""
    is_small_json = (
        path.suffix.lower() == ".json" and path.is_file() and path.stat().st_size < 2**13
    )
    return is_small_json and isinstance(_parse(path), ClusterFile)


def read_target(path: Path) -> ClusterFile | str:
    """A cluster file, or the address in one of Dask's scheduler files, whatever its name."""
    # Raised here, away from the frames and exceptions that hold the file's text.
    match _parse(path):
        case ClusterError() as error:
            raise error
        case target:
            return target


def _parse(path: Path) -> ClusterFile | str | ClusterError:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_BYTES)
    except OSError as error:
        return ClusterError(f"Cannot read {path}: {error.strerror}. {_hint(path, error)}")
    try:
        # This finds the encoding, and allows the line breaks that mail puts into long strings.
        fields = json.loads(data, strict=False)
        if FORMAT_FIELD not in fields:
            return _text(fields, "address")
        if fields[FORMAT_FIELD] > FORMAT:
            return ClusterError(
                f"{path} has format {fields[FORMAT_FIELD]}, and this nbcluster reads up to "
                f"{FORMAT}. Install the version that the scheduler runs."
            )
        return _from_format_1(fields)
    except (ValueError, LookupError, TypeError, RecursionError, UnsupportedAlgorithm):
        if FORMAT_FIELD.encode() in data.replace(b"\0", b""):
            return ClusterError(
                f"The cluster file {path} is damaged. Get a new copy as a file: pasting it into "
                "a message or a word processor can change it."
            )
        return ClusterError(f"{path} is neither a cluster file nor a scheduler file. {_WRITERS}")


def _from_format_1(fields: dict[str, Any]) -> ClusterFile:
    certificate = x509.load_der_x509_certificate(base64.b64decode(fields["certificate"]))
    key = serialization.load_der_private_key(base64.b64decode(fields["key"]), None)
    addresses = _text(fields, "address"), _text(fields, "listen")
    if (
        not isinstance(key, ec.EllipticCurvePrivateKey)
        or key.public_key() != certificate.public_key()
        or not all(map(_ADDRESS.fullmatch, addresses))
    ):
        raise ValueError
    return ClusterFile(*addresses, certificate, key)


def _text(fields: dict[str, Any], name: str) -> str:
    return str.strip(fields[name])


def _hint(path: Path, error: OSError) -> str:
    if isinstance(error, PermissionError):
        return "A cluster file is readable by its owner alone: ask for a copy of your own."
    if isinstance(error, FileNotFoundError) and os.access(path.parent, os.R_OK):
        # Browsers and mail programs rename what they save: "cluster (1).json", "cluster.json.txt".
        alike = sorted(other.name for other in path.parent.iterdir() if path.stem in other.name)
        if alike:
            return suggestion(path.name, alike[:10])
        return f"Put it in {path.parent.absolute()}, or give its path. {_WRITERS}"
    return _WRITERS
