"""A host, and one scheduler or worker that runs there over its own SSH connection."""

import asyncio
import contextlib
import logging
import re
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from nbcluster.client.connect.sidecar import UP
from nbcluster.launch.bare.build import PROGRESS
from nbcluster.launch.bare.commands import WANTED
from nbcluster.launch.node.orders import READY, BeScheduler, BeWorker, line_of
from nbcluster.protocol.errors import ClusterError

EXIT_SECONDS = 30
# A --setup step may be silent for long, but a login script that waits for input is for ever.
SILENCE_SECONDS = 900
_LINES_KEPT = 15
_COMMAND_NOT_FOUND = 127
_HOST = re.compile(
    r"(?:ssh://)?(?:(?P<user>[\w.][\w.@\\-]*)@)?"
    r"(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[\da-fA-F:.]+)\])(?::(?P<port>\d{1,5}))?/?"
)
_Orders = Callable[[], Awaitable[BeScheduler | BeWorker]]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    label: str
    name: str
    user: str | None
    port: int | None

    @property
    def ssh_command(self) -> str:
        port = f"-p {self.port} " if self.port else ""
        return f"ssh {port}{self.user}@{self.name}" if self.user else f"ssh {port}{self.name}"


def parse_hosts(name: str, value: Any) -> tuple[Host, ...]:
    listed = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    hosts: dict[tuple[str, int | None], Host] = {}
    for label in listed.replace(",", " ").split():
        found = _HOST.fullmatch(label)
        if not found or not 0 < int(found["port"] or 22) < 2**16:
            raise ClusterError(
                f"{label!r} is not a host. Write HOST, USER@HOST or USER@HOST:PORT, with an IPv6 "
                "address in brackets."
            )
        port = int(found["port"]) if found["port"] else None
        host = Host(label, found["name"] or found["ipv6"], found["user"], port)
        if hosts.setdefault((host.name.lower(), port), host) is not host:
            raise ClusterError(f"{host.name} is named twice. One worker uses a whole machine.")
    if not hosts:
        raise ClusterError("Name at least one host: `%cluster start ssh HOST...`")
    return tuple(hosts.values())


class Remote:
    """Starts at once, in the running event loop."""

    def __init__(
        self,
        host: Host,
        role: str,
        options: dict[str, Any],
        command: str,
        orders: _Orders,
        bundle: Callable[[], str],
    ) -> None:
        self._bundle = bundle
        # What it is doing in order to build an environment.
        self.step: str | None = None
        self.host = host
        # The host's IP address as seen from here, and the node's address as it sees itself.
        self.peer: str | None = None
        self.address: str | None = None
        self.is_up = asyncio.Event()
        # Why it is no longer running.
        self.failure: str | None = None
        self._role = role
        self._process: Any = None
        self._is_ready = asyncio.Event()
        self._has_orders = False
        self._task = asyncio.create_task(self._run(options, command, orders))

    @property
    def is_cut_off(self) -> bool:
        """It came up and then its connection dropped, so it may well be running still."""
        return bool(self.address and self.failure) and self._process.returncode is None

    async def stop(self) -> bool:
        """Returns whether it is known to have ended."""
        if self._process:
            with contextlib.suppress(OSError):
                self._process.stdin.write("\n")
            await asyncio.wait([self._task], timeout=EXIT_SECONDS)
        if self._process and not self._task.done():
            with contextlib.suppress(OSError):
                self._process.kill()
        self._task.cancel()
        await asyncio.wait([self._task])
        return not self._has_orders or self._process.returncode is not None

    async def _run(self, options: dict[str, Any], command: str, orders: _Orders) -> None:
        import asyncssh

        host = self.host
        named = {"username": host.user, "port": host.port}
        options = options | {key: value for key, value in named.items() if value}
        try:
            async with asyncssh.connect(host.name, **options) as connection:
                self.peer = (connection.get_extra_info("peername") or [None])[0]
                # A terminal would echo the key, and end the node when the connection drops.
                creating = connection.create_process(
                    command, stderr=asyncssh.STDOUT, request_pty=False, errors="replace"
                )
                self._process = await asyncio.wait_for(creating, options["connect_timeout"])
                sending = asyncio.create_task(self._send(orders))
                try:
                    self.failure = await self._follow()
                finally:
                    sending.cancel()
        except asyncssh.HostKeyNotVerifiable:
            self.failure = (
                f"The key of {host.label} is not among your known hosts, or has changed. Log in "
                f"once with `{host.ssh_command}` in a terminal and check it, or give --known-hosts."
            )
        except asyncssh.PermissionDenied:
            self.failure = (
                f"{host.label} refused the login. `{host.ssh_command}` must work with no password: "
                "use ssh-copy-id, add a locked key to ssh-agent, or give --key or USER@HOST."
            )
        except asyncssh.KeyImportError as error:
            self.failure = (
                f"A key cannot be used: {error}. Give --key a private key with no passphrase, or "
                "add the key to ssh-agent and leave --key out."
            )
        except Exception as error:
            cause = str(error) or "no answer in time"
            self.failure = f"SSH to {host.label} failed: {cause}. Try `{host.ssh_command}`."
        logger.info("%s", self.failure)

    async def _send(self, orders: _Orders) -> None:
        await self._is_ready.wait()
        line = line_of(await orders())
        with contextlib.suppress(OSError):
            self._process.stdin.write(line)
            self._has_orders = True

    async def _follow(self) -> str:
        """Reads to the end, since a node whose output nobody takes would block."""
        lines: deque[str] = deque(maxlen=_LINES_KEPT)
        while True:
            limit = None if self._is_ready.is_set() else SILENCE_SECONDS
            try:
                line = await asyncio.wait_for(self._process.stdout.readline(), limit)
            except TimeoutError:
                return (
                    f"{self.host.label} was silent for {limit} s before nbcluster started. Check "
                    f"that `{self.host.ssh_command} true` returns, and that --setup asks nothing."
                )
            if not line:
                break
            if line.strip() == WANTED:
                self.step = "sending nbcluster"
                self._process.stdin.write(self._bundle())
            elif line.startswith(PROGRESS):
                self.step = line.removeprefix(PROGRESS).strip()
            elif line.startswith(UP):
                self.address = line.removeprefix(UP).strip()
                self.is_up.set()
                logger.info("Started a %s on %s at %s", self._role, self.host.label, self.address)
            elif line.strip() == READY:
                self.step = None
                self._is_ready.set()
            elif line.strip():
                lines.append(line.rstrip()[:500])
                logger.debug("The %s on %s: %s", self._role, self.host.label, lines[-1])
        await self._process.wait_closed()
        output, status = "\n".join(lines), self._process.returncode
        if status == _COMMAND_NOT_FOUND or re.search("No module named|Unknown option", output):
            return (
                f"{self.host.label} could not run nbcluster:\n{output}\nIt needs Python 3.8 "
                "or later: give --python the path of one, or load it with --setup."
            )
        how = "lost its connection" if status is None else f"ended with status {status}"
        said = f" Its output ends:\n{output}" if output else ""
        if self._role == "worker" and not self.address and "timed out" in output.lower():
            said += "\nIt must reach the scheduler's port: see --scheduler-port and --interface."
        return f"The {self._role} on {self.host.label} {how}.{said}"
