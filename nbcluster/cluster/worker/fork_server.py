"""A worker's handle on a fork server, which imports a framework once and forks its trainers."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

from nbcluster.cluster.worker.recipe import Recipe, surroundings
from nbcluster.packages.overlay import OVERLAY
from nbcluster.protocol.forking import Exited, Forked, FromForkServer, Imported
from nbcluster.protocol.frames import last_words, read_frames

logger = logging.getLogger(__name__)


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


def _delete_soon(folder: Path) -> None:
    # Python starts no thread while it exits, and by then the worker has deleted the folder.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=shutil.rmtree, args=[folder, True], daemon=True).start()


class ForkServer:
    def __init__(self, recipe: Recipe, folder: Path, blob_folder: Path) -> None:
        """The recipe's packages are in the overlay of `folder`."""
        self.recipe, self.surroundings = recipe, surroundings()
        # A trainer goes on importing from here, and may outlive the server.
        weakref.finalize(self, _delete_soon, folder)
        self.looked_for: set[str] | None = None
        self.messages, self.last_words = 0, ""
        self.imported = asyncio.Event()
        self.can_fork = self.takes_requests = True
        self.has_failed = False
        self._requested: deque[Child] = deque()
        self._children: dict[int, Child] = {}
        self._log = tempfile.TemporaryFile("a+b", dir=folder)  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(blob_folder), recipe.framework]
            environment = recipe.environment()
            paths = [str(folder / OVERLAY), environment.get("PYTHONPATH", "")]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nbcluster.trainer", *arguments],
                cwd=folder,
                env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        logger.info("Importing %s in fork server %d", recipe.framework, self.process.pid)
        self.task = asyncio.create_task(self._serve())

    def suits(self, recipe: Recipe) -> bool:
        """Whether it has loaded just what a server for `recipe` would, as far as is known yet."""
        ours = self.recipe
        if (ours.framework, ours.environment()) != (recipe.framework, recipe.environment()):
            return False
        if self.looked_for is None and not self.imported.is_set():
            # Most packages make no difference, so the worker's own server is worth waiting for.
            is_likely = not ours.packages and not recipe.replaces_framework
            return is_likely or ours.packages == recipe.packages
        return self.loaded_of(ours) == self.loaded_of(recipe)

    def loaded_of(self, recipe: Recipe) -> set[Path]:
        """Those of its packages that this server's imports would have met."""
        met = self.looked_for
        packages = recipe.packages.items()
        return {f for f, each in packages if met is None or not met.isdisjoint(each.modules)}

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
                case Imported(obstacle, modules):
                    self.can_fork, self.looked_for = obstacle is None, set(modules)
                    self.imported.set()
                    if obstacle:
                        logger.info("Each trainer imports for itself. No forking: %s", obstacle)
                case Forked(pid):
                    self._children[pid] = child = self._requested.popleft()
                    child.pid = pid
                    child.started.set()
                case Exited(pid, code):
                    self._children.pop(pid).end(code)
