"""A worker's handle on one trainer process."""

import asyncio
import contextlib
import re
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from nbcluster.cluster.worker.fork_server import Child, ForkServer
from nbcluster.cluster.worker.fork_servers import ForkServers
from nbcluster.cluster.worker.ports import reserved_address
from nbcluster.cluster.worker.recipe import Recipe
from nbcluster.packages import advice, overlay
from nbcluster.protocol.frames import NATIVE_LOGS, frame, last_words, read_frames
from nbcluster.protocol.orders import FromTrainer, Pulse, ToTrainer
from nbcluster.protocol.packages import Package

MEMORY_STATISTICS = Path("/proc/vmstat")


def _out_of_memory_kills() -> int | None:
    """Linux counts them for the whole machine, those of a container's or a job's limit too."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", MEMORY_STATISTICS.read_text(), re.MULTILINE):
            return int(count[1])
    return None


class TrainerProcess:
    """It leads its own process group, and ends that group when its socket closes."""

    def __init__(
        self,
        recipe: Recipe,
        servers: ForkServers,
        server: ForkServer,
        scratch: Path,
        on_report: Callable[["TrainerProcess", FromTrainer], None],
        on_exit: Callable[["TrainerProcess", str], None],
    ) -> None:
        self._recipe, self.framework = recipe, recipe.framework
        # Its overlay; which installation each of the notebook's packages has been in its life;
        # and those that it is known to have been given.
        self.packages: dict[Path, Package] = {}
        self.builds: dict[str, str] = {}
        self.imported: set[str] = set()
        self.local_rank = 0
        self._messages = 0
        self._kills_before = _out_of_memory_kills()
        self.kernel: str | None = None
        self.gang: str | None = None
        self.formed_by: str | None = None
        self._address = ""
        self._reservation = contextlib.ExitStack()
        self.folder = Path(tempfile.mkdtemp(prefix="trainer-", dir=scratch))
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._servers, self._server = servers, server
        self._child, self._is_killed = Child(), False
        self.task = asyncio.create_task(self._serve(on_report, on_exit))

    @property
    def pid(self) -> int:
        """Until it is forked, its fork server's signs of life count as its own."""
        return self._child.pid or self._server.process.pid

    @property
    def is_forked(self) -> bool:
        return bool(self._child.pid)

    @property
    def messages(self) -> int:
        return self._messages if self._child.pid else self._server.messages

    @property
    def could_not_import(self) -> bool:
        """Its fork server gave up, as another would."""
        return not self._child.pid and self._server.has_failed and (self._child.code or 0) > 0

    def is_as_new(self, recipe: Recipe) -> bool:
        """Whether its framework was loaded as a new trainer's would be."""
        server, ours = self._server, self._recipe
        return (
            recipe.framework in (ours.framework, self.framework, "none")
            and recipe.variables == ours.variables
            and server.loaded_of(recipe) <= server.recipe.packages.keys()
        )

    async def add_packages(self, packages: Mapping[Path, Package]) -> None:
        new = {folder: each for folder, each in packages.items() if folder not in self.packages}
        if new:
            await asyncio.to_thread(overlay.link, new, self.folder / overlay.OVERLAY)
            self.packages |= new

    def address_on(self, ip: str) -> str:
        """Where its peers will find it, for life."""
        self._address = self._address or self._reservation.enter_context(reserved_address(ip))
        return self._address

    def note_cell(self) -> None:
        """Kills for memory that came before this cell say nothing of its death."""
        self._kills_before = _out_of_memory_kills()

    def send(self, message: ToTrainer) -> None:
        self._outbox.put_nowait(frame(message))

    def kill(self, *, is_frozen: bool = False) -> None:
        if is_frozen and not self._child.pid:
            self._server.kill()
        if not self._is_killed:
            self._child.kill()
        self._is_killed = True

    async def _fork(self, connection: socket.socket) -> None:
        await self._server.imported.wait()
        while not self._is_killed and not self._server.suits(self._recipe):
            self._server = await self._servers.get(self._recipe)
            await self._server.imported.wait()
        if self._is_killed:
            self._child.end(None)
            return
        if is_own := not self._server.takes_requests and not self._server.has_failed:
            # It has been retired meanwhile, or has become another rank's trainer.
            self._server = await self._servers.start(self._recipe)
            await self._server.imported.wait()
        self._child = self._server.fork(connection, self.folder)
        if is_own:
            self._server.retire()
        if not self._server.can_fork:
            self._servers.replace_soon(self._recipe)
        await self._child.started.wait()
        if self._is_killed:
            self._child.kill()

    async def _serve(
        self,
        on_report: Callable[["TrainerProcess", FromTrainer], None],
        on_exit: Callable[["TrainerProcess", str], None],
    ) -> None:
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                await self._fork(theirs)
        except OSError as error:
            self._reservation.close()
            on_exit(self, f"Its trainer on {socket.gethostname()} could not start: {error}.")
            shutil.rmtree(self.folder, ignore_errors=True)
            return
        reader, writer = await asyncio.open_connection(sock=ours)
        writing = asyncio.create_task(self._write(writer))
        try:
            async for message in read_frames(reader, FromTrainer):
                self._messages += 1
                if not isinstance(message, Pulse):
                    on_report(self, message)
        finally:
            writing.cancel()
            self.kill()
            writer.close()
            self._reservation.close()
            await self._child.ended.wait()
            on_exit(self, self._obituary(self._child.code))
            await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)

    async def _write(self, writer: asyncio.StreamWriter) -> None:
        while True:
            writer.write(await self._outbox.get())

    def _obituary(self, code: int | None) -> str:
        how = "ended" if code is None else f"exited with code {code}"
        if code and code < 0:
            how = f"was ended by {signal.Signals(-code).name}"
        if code == -signal.SIGKILL:
            kills = _out_of_memory_kills()
            if kills is None:
                how += ", which often means that the machine ran out of memory"
            elif kills != self._kills_before:
                how = "ran out of memory and was killed. Try a smaller batch, or less data at once"
        with (self.folder / NATIVE_LOGS["stderr"]).open("a+b") as log:
            output = last_words(log) if self._child.pid else self._server.last_words
        fix = advice.missing_library(output, self.framework) if self.could_not_import else ""
        return f"Its trainer on {socket.gethostname()} {how}.{output}{fix}"
