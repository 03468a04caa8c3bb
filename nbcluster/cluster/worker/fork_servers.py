"""A worker's fork servers: one for each recipe in use, for as long as some kernel is connected."""

import asyncio
import contextlib
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

from nbcluster.cluster.worker.devices import has_tpu
from nbcluster.cluster.worker.fork_server import ForkServer
from nbcluster.cluster.worker.recipe import Recipe, surroundings
from nbcluster.packages import overlay
from nbcluster.protocol.spec import FRAMEWORK_MODULES

# After a server has become a trainer, that trainer's first steps should have the cores.
SPARE_DELAY_SECONDS = 10
# Each holds a framework in memory.
MOST_SERVERS = 4


class ForkServers:
    def __init__(self, scratch: Path, blob_folder: Path) -> None:
        self._scratch, self._blob_folder = scratch, blob_folder
        # Least recently used first.
        self._serving: list[ForkServer] = []
        self._alive: set[ForkServer] = set()
        self._choosing = asyncio.Lock()
        self._warming: set[asyncio.Task[None]] = set()
        self._is_resting = True

    async def get(self, recipe: Recipe) -> ForkServer:
        async with self._choosing:
            now = surroundings()
            needs_tpu = recipe.framework == "tpu" or (recipe.framework == "jax" and has_tpu())
            for server in list(self._serving):
                # TensorFlow may have claimed the TPU on being imported.
                holds_tpu = needs_tpu and server.recipe.framework == "tensorflow"
                if holds_tpu or not server.takes_requests or server.surroundings != now:
                    self._retire(server)
            found = (server for server in reversed(self._serving) if server.suits(recipe))
            server = next(found, None) or await self.start(recipe)
            self._serving = [*(other for other in self._serving if other is not server), server]
            for stale in self._serving[:-MOST_SERVERS]:
                self._retire(stale)
            return server

    async def modules_met(self, recipe: Recipe, patience: float) -> set[str]:
        """What importing this framework looks for, as far as any server has shown."""
        alike = [server for server in self._alive if server.recipe.framework == recipe.framework]
        if not any(server.looked_for for server in alike):
            alike = [next((s for s in alike if s.takes_requests), None) or await self.get(recipe)]
            # One that is frozen is dealt with once the run has started.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(alike[0].imported.wait(), patience)
        return set().union(*(server.looked_for or () for server in alike))

    async def start(self, recipe: Recipe) -> ForkServer:
        folder = Path(tempfile.mkdtemp(prefix="server-", dir=self._scratch))
        try:
            if recipe.packages:
                await asyncio.to_thread(overlay.link, recipe.packages, folder / overlay.OVERLAY)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._alive.add(server := ForkServer(recipe, folder, self._blob_folder))
        server.task.add_done_callback(lambda _: self._alive.discard(server))
        return server

    def warm_up(self, recipe: Recipe) -> None:
        self._is_resting = False
        if all(map(find_spec, FRAMEWORK_MODULES[recipe.framework])):
            self._warm_up_after(0, recipe)

    def replace_soon(self, recipe: Recipe) -> None:
        """For a server that has become a trainer."""
        self._warm_up_after(SPARE_DELAY_SECONDS, recipe)

    def rest(self) -> None:
        self._is_resting = True
        for server in list(self._serving):
            self._retire(server)

    async def close(self) -> None:
        self._is_resting = True
        for task in self._warming:
            task.cancel()
        for server in self._alive:
            server.kill()
        await asyncio.gather(*(server.task for server in self._alive), return_exceptions=True)

    def _retire(self, server: ForkServer) -> None:
        self._serving.remove(server)
        server.retire()

    def _warm_up_after(self, seconds: float, recipe: Recipe) -> None:
        async def warm_up() -> None:
            await asyncio.sleep(seconds)
            # If it cannot start, the run that needs it will say why.
            with contextlib.suppress(OSError):
                if not self._is_resting:
                    await self.get(recipe)

        self._warming.add(task := asyncio.create_task(warm_up()))
        task.add_done_callback(self._warming.discard)
