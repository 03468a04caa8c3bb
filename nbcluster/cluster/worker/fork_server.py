"""A worker's handles on its fork servers, which import a framework once and fork its trainers."""

import asyncio
import contextlib
import logging
import os
import re
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

import dask.config

from nbcluster.protocol.forking import Exited, Forked, FromForkServer, Imported
from nbcluster.protocol.frames import last_words, read_frames
from nbcluster.protocol.spec import Framework

logger = logging.getLogger(__name__)

# After a server has become a trainer, that trainer's first steps should have the cores.
SPARE_DELAY_SECONDS = 10
_NANNY_ONLY = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# A cell may print its environment.
_MAY_HOLD_KEYS = re.compile("DASK_(INTERNAL_INHERIT_CONFIG|DISTRIBUTED__.*TLS__)", re.IGNORECASE)


def trainer_environment() -> dict[str, str]:
    environment = dict(os.environ)
    # Dask's nanny holds its workers to one thread each; a trainer should have the machine.
    nanny = dask.config.get("distributed.nanny.pre-spawn-environ")
    for name in (*_NANNY_ONLY, "MALLOC_TRIM_THRESHOLD_"):
        if environment.get(name) == str(nanny.get(name)):
            del environment[name]
    for name in filter(_MAY_HOLD_KEYS.match, os.environ):
        del environment[name]
    environment.pop("TF_CONFIG", None)
    environment.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    environment.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    return environment | {
        "KERAS_BACKEND": "tensorflow",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        # Sets of strings must iterate in one order on all ranks.
        "PYTHONHASHSEED": "0",
    }


def _surroundings() -> tuple[dict[str, str], list[float]]:
    """A trainer must find what a new Python would: today's variables and installed packages."""
    folders = map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    return trainer_environment(), [path.stat().st_mtime for path in folders if path.is_dir()]


@dataclass(eq=False)
class Child:
    """A process that leads its own group, and that we hear of through its parent."""

    pid: int | None = None
    # None if the fork server died first, and so could not tell.
    code: int | None = None
    started: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def end(self, code: int | None) -> None:
        self.code = code
        self.started.set()
        self.ended.set()

    def kill(self) -> None:
        """With all that it has started, which keeps its id from being used again."""
        if self.pid is None:
            return
        # One that has only just been forked leads no group yet.
        for send in [os.killpg] if self.code is not None else [os.kill, os.killpg]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                send(self.pid, signal.SIGKILL)


class ForkServer:
    def __init__(self, framework: Framework, scratch: Path, blob_folder: Path) -> None:
        self.framework, self.surroundings = framework, _surroundings()
        self.messages, self.last_words = 0, ""
        self.imported = asyncio.Event()
        self.can_fork = self.takes_requests = True
        self.has_failed = False
        self._requested: deque[Child] = deque()
        self._children: dict[int, Child] = {}
        self._log = tempfile.TemporaryFile("a+b", dir=scratch)  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(blob_folder), framework]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nbcluster.trainer", *arguments],
                cwd=scratch,
                env=self.surroundings[0],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        logger.info("Importing %s in fork server %d", framework, self.process.pid)
        self.task = asyncio.create_task(self._serve())

    def fork(self, connection: socket.socket, folder: Path) -> Child:
        child = Child()
        if self.task.done():
            child.end(self.process.returncode)
            return child
        self._requested.append(child)
        self.takes_requests &= self.can_fork
        descriptor = os.open(folder, os.O_RDONLY)
        # If the server has died, `_serve` is about to say so.
        with contextlib.suppress(OSError):
            socket.send_fds(self._socket, [b"\0"], [connection.fileno(), descriptor])
        os.close(descriptor)
        return child

    def retire(self) -> None:
        """It ends after the last of its trainers."""
        self.takes_requests = False
        if not self.imported.is_set():
            self.kill()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self.takes_requests = False
        self.process.kill()

    async def _serve(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._socket)
        try:
            await self._listen(reader)
            self.has_failed = self.takes_requests
        finally:
            # Also when the worker's loop ends, since trainers' tasks wait for their exit codes.
            self.takes_requests = False
            writer.close()
            if not self.has_failed and self.process.pid not in self._children:
                self.kill()
            code = await asyncio.to_thread(self.process.wait)
            with self._log:
                self.last_words = last_words(self._log)
            if self.has_failed:
                logger.warning("The fork server ended with code %d.%s", code, self.last_words)
            self.imported.set()
            for child in (*self._requested, *self._children.values()):
                child.end(code if child.pid in (None, self.process.pid) else None)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        async for message in read_frames(reader, FromForkServer):
            self.messages += 1
            match message:
                case Imported(obstacle):
                    self.can_fork = obstacle is None
                    self.imported.set()
                    if obstacle:
                        logger.info("Each trainer imports for itself. No forking: %s", obstacle)
                case Forked(pid):
                    self._children[pid] = child = self._requested.popleft()
                    child.pid = pid
                    child.started.set()
                case Exited(pid, code):
                    self._children.pop(pid).end(code)


class ForkServers:
    """One for each framework in use, for as long as some kernel is connected."""

    def __init__(self, scratch: Path, blob_folder: Path) -> None:
        self._scratch, self._blob_folder = scratch, blob_folder
        self._serving: dict[Framework, ForkServer] = {}
        self._alive: set[ForkServer] = set()
        self._latest: Framework = "tensorflow"
        self._is_resting = True

    def get(self, framework: Framework) -> ForkServer:
        self._latest = framework
        for server in list(self._serving.values()):
            # TensorFlow may have claimed the TPU on being imported.
            holds_tpu = (framework, server.framework) == ("tpu", "tensorflow")
            if holds_tpu or not server.takes_requests or server.surroundings != _surroundings():
                self._serving.pop(server.framework).retire()
        if framework not in self._serving:
            self._serving[framework] = self.start(framework)
        return self._serving[framework]

    def start(self, framework: Framework) -> ForkServer:
        self._alive.add(server := ForkServer(framework, self._scratch, self._blob_folder))
        server.task.add_done_callback(lambda _: self._alive.discard(server))
        return server

    def warm_up(self) -> None:
        self._is_resting = False
        self.get(self._latest)

    def replace_soon(self) -> None:
        """For a server that has become a trainer."""
        asyncio.get_running_loop().call_later(
            SPARE_DELAY_SECONDS, lambda: self._is_resting or self.get(self._latest)
        )

    def rest(self) -> None:
        self._is_resting = True
        while self._serving:
            self._serving.popitem()[1].retire()

    async def close(self) -> None:
        self._is_resting = True
        for server in self._alive:
            server.kill()
        await asyncio.gather(*(server.task for server in self._alive), return_exceptions=True)
