"""Workers on machines that SSH reaches.

Dask's SSHCluster is not used: it puts TLS keys on command lines, and cannot add a host later.
"""

import asyncio
import contextlib
import re
import shlex
import sys
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from distributed.comm.addressing import get_address_host_port, unparse_host_port
from distributed.core import rpc
from distributed.utils import LoopRunner

from nbcluster import settings
from nbcluster.client.dask_client import on_its_loop
from nbcluster.client.doctor.basics import is_loopback
from nbcluster.client.flags import count, flag, port_number, text, texts
from nbcluster.launch.bare import commands
from nbcluster.launch.bare.bundle import Bundle
from nbcluster.launch.folder import FOLDER, Contact
from nbcluster.launch.launcher import Launcher
from nbcluster.launch.node.orders import MODULE, BeScheduler, BeWorker, Keys
from nbcluster.launch.ssh.remote import Host, Remote, parse_hosts
from nbcluster.protocol.durations import DAY, duration, spell
from nbcluster.protocol.errors import ClusterError

LOGIN_SECONDS = 30


def _file(name: str, value: Any) -> str:
    if not (path := Path(text(name, value)).expanduser()).is_file():
        raise ClusterError(f"{name}: there is no file {path}.")
    return str(path)


@dataclass(kw_only=True)
class Ssh(Launcher):
    """Start a worker on each host over SSH. The first host also runs the scheduler."""

    extra = "ssh"
    library = "asyncssh"

    hosts: tuple[Host, ...] = flag(
        "machines, as [USER@]HOST[:PORT] or names from ~/.ssh/config",
        "HOST",
        parse_hosts,
        required=True,
        positional=True,
        many=True,
    )
    workers: int = flag("use only the first N hosts for now", "N", count, short="-n")
    time: int = flag("stop everything after this long", "TIME", duration, default=7 * DAY)
    python: str = flag("Python on the hosts; default: any that they have", "PATH", text)
    setup: tuple[str, ...] = flag(
        "a shell command to run first on each host", "COMMAND", texts, default=(), repeats=True
    )
    key: str | None = flag("a private key; default: as ssh would choose", "FILE", _file)
    known_hosts: str | None = flag("default: ~/.ssh/known_hosts", "FILE", _file)
    interface: str | None = flag("the network for training, such as ib0", "NAME", text)
    scheduler_port: int | None = flag("default: any free port", "PORT", port_number)

    def __post_init__(self) -> None:
        self.workers = self.workers or len(self.hosts)
        self._check_enough_hosts(self.workers)
        first, *others = self.hosts
        # Other machines could not reach a scheduler on the address of `localhost`.
        self._at_ssh_address = not self.interface and (
            not is_loopback(first.name) or all(is_loopback(host.name) for host in others)
        )
        self._file = Path(FOLDER, f"ssh-{uuid.uuid4().hex[:8]}.json").expanduser()
        self.folder.cluster_file = self._file
        self._runner = LoopRunner(asynchronous=False)
        self._scheduler: Remote | None = None
        self._address: str | None = None
        self._packed = ""
        self._workers: dict[Host, Remote] = {}

    def dry_run(self) -> str:
        roles = [("scheduler", self.hosts[0])]
        roles += [("worker", host) for host in self.hosts[: self.workers]]
        return "\n".join(
            [
                f"On {', '.join(f'{host.label} ({role})' for role, host in roles)}:",
                self._command(),
                "Each reads its role and a temporary TLS key from its standard input.",
                f"All stop after {spell(self.time)}, or after {spell(self.idle)} unused.",
            ]
        )

    def start(self) -> None:
        self._keys = Keys.temporary()
        self._runner.start()
        on_its_loop(self._runner, self._start()).result()

    def scheduler(self) -> Contact | None:
        assert self._scheduler
        if not (address := self._scheduler.address):
            return None
        # Behind NAT, the address that it has is not the one that reaches it from here.
        if self._at_ssh_address and self._scheduler.peer:
            _, port = get_address_host_port(address)
            address = f"tls://{unparse_host_port(self._scheduler.peer, port)}"
        self._address = address
        # Only a new kernel needs the file, so a home that cannot be written is no reason to fail.
        with contextlib.suppress(OSError, ClusterError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._keys.cluster_file(address).write(self._file)
        return address, self._keys.security()

    def scale(self, workers: int) -> None:
        self._check_enough_hosts(workers)
        on_its_loop(self._runner, self._scale(workers)).result()

    def waiting_reason(self) -> str | None:
        assert self._scheduler
        remotes = [self._scheduler, *self._workers.values()]
        if failures := [r.failure for r in remotes if r.failure and not r.is_cut_off]:
            raise ClusterError("\n".join(dict.fromkeys(failures)))
        late = [*dict.fromkeys(r.host.label for r in remotes if not r.address)]
        steps = sorted(filter(None, (r.step for r in remotes)), key=lambda s: "waiting" in s)
        step = steps[0] if steps else "starting"
        return f"{step} on {', '.join(late[:5])}{', ...' * (len(late) > 5)}" if late else None

    def close(self) -> None:
        if not self._runner.is_started():
            return
        try:
            on_its_loop(self._runner, self._close()).result()
        finally:
            self._runner.stop()
        # Not after a failure, when it is the way back in.
        if self.rejoin_file():
            self._file.unlink()

    async def _start(self) -> None:
        async def orders() -> BeScheduler:
            port = self.scheduler_port or 0
            return BeScheduler(
                self._keys, self.time, self.idle, self.interface, self._at_ssh_address, port
            )

        first = self.hosts[0]
        self._scheduler = Remote(
            first, "scheduler", self._options(), self._command(), orders, self._line
        )

    async def _scale(self, workers: int) -> None:
        cut_off = {host.label for host, remote in self._workers.items() if remote.is_cut_off}
        if cut_off:
            joined = (await self._ask_scheduler("identity", n_workers=-1))["workers"].values()
            cut_off &= {worker["name"] for worker in joined}
        alive = [h for h, r in self._workers.items() if not r.failure or h.label in cut_off]
        spare = [host for host in self.hosts if host not in self._workers]
        # A host that has failed gets another try only when there is no other.
        wanted = [*dict.fromkeys([*alive, *spare, *self.hosts])][:workers]
        leaving = [host for host in self._workers if host not in alive or host not in wanted]
        if names := [host.label for host in leaving if host.label in cut_off]:
            await self._ask_scheduler("retire_workers", names=names, close_workers=True)
        await asyncio.gather(*(self._workers.pop(host).stop() for host in leaving))
        for host in wanted:
            if host not in self._workers:
                self._workers[host] = self._worker(host)

    def _worker(self, host: Host) -> Remote:
        async def orders() -> BeWorker:
            assert self._scheduler
            await self._scheduler.is_up.wait()
            assert self._scheduler.address
            return BeWorker(self._keys, self._scheduler.address, host.label, self.interface)

        return Remote(host, "worker", self._options(), self._command(), orders, self._line)

    async def _close(self) -> None:
        if self._scheduler is None:
            return
        # Workers follow their scheduler even if they are not told, so only its end matters.
        remotes = [self._scheduler, *self._workers.values()]
        has_ended, *_ = await asyncio.gather(*(remote.stop() for remote in remotes))
        if not has_ended and self._address:
            with contextlib.suppress(ClusterError):
                await self._ask_scheduler("terminate", reply=False)
                has_ended = True
        if not has_ended:
            raise ClusterError(
                f"{self.hosts[0].label} did not confirm that the scheduler has stopped. If it has "
                f"not, it will within {spell(self.idle)} of its last run. To stop it now, end the "
                f"process `{MODULE}` there."
            )

    async def _ask_scheduler(self, request: str, **arguments: Any) -> Any:
        """Over Dask's own port, for nodes that have outlived their SSH connection."""
        security = self._keys.security().get_connection_args("client")
        timeout = settings.seconds("connect-timeout")
        try:
            async with rpc(self._address, connection_args=security, timeout=timeout) as scheduler:
                return await asyncio.wait_for(
                    getattr(scheduler, request)(**arguments), LOGIN_SECONDS
                )
        except OSError:
            raise ClusterError(f"The scheduler at {self._address} is not answering.") from None

    def _check_enough_hosts(self, workers: int) -> None:
        if workers > len(self.hosts):
            raise ClusterError(
                f"{workers} workers need {workers} hosts, one each, but the cluster has "
                f"{len(self.hosts)}. Name more hosts in `%cluster start ssh`."
            )

    @cached_property
    def _bundle(self) -> Bundle:
        return Bundle()

    def _line(self) -> str:
        """The bundle, which is packed only if some host asks for it."""
        self._packed = self._packed or commands.as_line(self._bundle.pack(with_pip=True))
        return self._packed

    def _command(self) -> str:
        # SSH starts in the home folder, and quotes would keep the shell from expanding `~`.
        given = self.python and re.sub(r"^~/", "./", self.python)
        notebooks = None if sys.platform == "win32" else sys.executable
        finding = commands.find_python(given, notebooks, self._bundle.key, None)
        # On one line and for `sh`, since the account's own shell may be of another family.
        steps = [*finding, f'exec "$python" -P -m {MODULE}']
        command = f"exec sh -c {shlex.quote(' '.join(map(str.strip, steps)))}"
        if not self.setup:
            return command
        # Until the node reads the input, a guard does, and ends a step that hangs when we stop.
        guard = "{ read; kill 0; } <&0 &>/dev/null & guard=$!; disown"
        steps = [f"eval {shlex.quote(step)} </dev/null" for step in self.setup]
        script = " && ".join([guard, *steps, "kill $guard", command])
        # A login shell, where `module` is defined.
        return f"exec bash -lc {shlex.quote(script)}"

    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"connect_timeout": LOGIN_SECONDS, "keepalive_interval": 30}
        if self.key:
            options["client_keys"] = [self.key]
        if self.known_hosts:
            options["known_hosts"] = self.known_hosts
        return options
