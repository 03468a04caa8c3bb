"""Reaching a scheduler, and saying why that failed. No message here holds a credential."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, Security
from distributed.comm.core import CommClosedError

from nbcluster import settings
from nbcluster.client import dask_client
from nbcluster.client.connect import wrong_port
from nbcluster.client.connect.cluster_file import ClusterFile
from nbcluster.client.dask_client import PromptClient
from nbcluster.cluster.releases import CLIENT_NAME
from nbcluster.protocol.errors import ClusterError

_TLS = "distributed.comm.tls"
_CREDENTIALS = ("ca-file", "client.cert", "client.key")
_NOT_REACHED = (ConnectionRefusedError, socket.gaierror, ssl.SSLCertVerificationError)
_USE_THE_FILE = "If `nbcluster serve` started it, connect with its cluster file instead."


class ServedClient(PromptClient):
    @property
    def dashboard_link(self) -> str:
        # `nbcluster serve` has none, and Dask's own would then break the client's display.
        return ""


def dial(target: Any) -> Client:
    """`target` is an address, a cluster file or a Dask cluster."""
    kind: Any = PromptClient
    address, security = target, None
    if isinstance(target, ClusterFile):
        kind, address, security = ServedClient, target.address, target.security()
    elif isinstance(target, str):
        security = _configured_security(target)
    timeout = settings.seconds("connect-timeout")
    try:
        client: Client = kind(
            address, security=security, timeout=timeout, set_as_default=False, name=CLIENT_NAME
        )
    except Exception as error:
        # Dask takes another service's greeting for a length, and raises whatever that leads to.
        is_open = isinstance(target, str) and not isinstance(_root_cause(error), _NOT_REACHED)
        mix_up = is_open and wrong_port.what_listens(target)
        raise ClusterError(mix_up or explain(target, error)) from None
    # The address is right, so later connections can wait out a busy scheduler or a poor link.
    client.rpc.timeout = settings.seconds("silence-timeout")
    return client


@contextmanager
def client_of(target: object) -> Iterator[Client]:
    """A client that the user gave stays open."""
    if isinstance(target, Client):
        yield target
        return
    client = dial(target)
    try:
        yield client
    finally:
        dask_client.close(client)


def wants_tls() -> bool:
    """Whether Dask's settings make an address with no scheme a TLS one."""
    comm = dask.config.get("distributed.comm")
    return bool(comm["require-encryption"] or comm["default-scheme"] == "tls")


def was_refused(error: BaseException) -> bool:
    """Something answered with a certificate that we do not trust. Trying again will not help."""
    return isinstance(_root_cause(error), ssl.SSLCertVerificationError)


def explain(target: Any, error: BaseException) -> str:
    seconds, cause = settings.seconds("connect-timeout"), _root_cause(error)
    detail = f" ({cause.strerror})" if isinstance(cause, OSError) and cause.strerror else ""
    if isinstance(target, ClusterFile):
        if was_refused(error):
            return (
                f"The scheduler at {target.address} does not match this cluster file: it was "
                "started with another one, or this machine's date is wrong. Ask for the file "
                "that `nbcluster serve` is using now."
            )
        return (
            f"No scheduler answered at {target.address} within {seconds:g} s{detail}. Check "
            "that `nbcluster serve` is running, and that this machine can reach that port."
        )
    address = getattr(target, "scheduler_address", target)
    hung_up = isinstance(error, CommClosedError)
    if address.startswith("tls://") and isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"The certificate of the scheduler at {address} is not trusted here "
            f"({cause.verify_message}). Check the Dask setting {_TLS}.ca-file. {_USE_THE_FILE}"
        )
    if address.startswith("tls://") and hung_up:
        return (
            f"The scheduler at {address} did not accept this notebook's certificate. Check that "
            f"{_TLS}.client.cert is signed by the cluster's authority and has not expired."
        )
    if hung_up:
        return (
            f"Something at {address} answered and hung up. If it is a scheduler that uses TLS, "
            f"write tls:// and set Dask's TLS settings. {_USE_THE_FILE}"
        )
    scheme = " and that it begins with tls://" if address.startswith("tls://") else ""
    return (
        f"No Dask scheduler answered at {address} within {seconds:g} s{detail}. Check that its "
        f"port is open, that this is the address that `dask scheduler` printed{scheme}, or leave "
        "the address out to start local workers. For a cluster file, give its whole name."
    )


def _root_cause(error: BaseException) -> BaseException:
    # The last link of a timeout's chain is only the cancellation that it came by.
    cause = error.__cause__
    return _root_cause(cause) if isinstance(cause, Exception) else error


def _configured_security(address: str) -> Security:
    """A setting may hold the key itself, so messages name settings and never their values."""
    try:
        security = Security()
    except ValueError as error:
        raise ClusterError(f"Dask's TLS settings are wrong: {error}") from None
    if security.require_encryption and address.startswith("tcp://"):
        raise ClusterError(
            f"Dask's setting distributed.comm.require-encryption rules out {address}. Use a "
            "tls:// address, or turn the setting off."
        )
    given = security.get_tls_config_for_role("client")
    has_credentials = given["ca_file"] and given["cert"]
    if address.startswith("tls://") and not has_credentials:
        raise ClusterError(
            f"{address} needs credentials. Set Dask's {_TLS}.ca-file, .client.cert and "
            f".client.key. {_USE_THE_FILE}"
        )
    if has_credentials:
        if problem := next(filter(None, map(_problem_with, _CREDENTIALS)), None):
            raise ClusterError(problem)
        try:
            security.get_connection_args("client")
        except (OSError, ValueError) as error:
            raise ClusterError(
                f"Dask's settings {_TLS}.ca-file, .client.cert and .client.key cannot be used "
                f"({getattr(error, 'reason', None) or 'not in PEM form'}). Each is a PEM file, "
                "and the key must be the certificate's."
            ) from None
    return security


def _problem_with(credential: str) -> str | None:
    setting = f"{_TLS}.{credential}"
    if not (value := str(dask.config.get(setting) or "")):
        return None
    try:
        text = value if "\n" in value else Path(value).read_text(errors="replace")
    except OSError as error:
        return f"The file that Dask's setting {setting} names cannot be read: {error.strerror}."
    if "BEGIN ENCRYPTED" in text or ",ENCRYPTED" in text:
        # OpenSSL would ask for it on a terminal that nobody is watching.
        return f"The key in {setting} has a passphrase. Dask needs one without: see `openssl pkey`."
    return None
