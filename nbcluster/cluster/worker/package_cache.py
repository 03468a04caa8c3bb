"""The packages that a worker holds for its trainers, each in a folder of its own."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbcluster import settings
from nbcluster.packages import archives, index
from nbcluster.packages.installation import files_under
from nbcluster.protocol.blobs import shortfall
from nbcluster.protocol.errors import ClusterError

# uv itself gives up on a silent server much sooner.
INSTALL_SECONDS = 3600
_LINES_SHOWN = 8


class PackageCache:
    """A package appears only once it is whole, and never changes."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        # Least recently used first.
        self._sizes: dict[Path, int] = {}

    def find(self, key: str) -> Path | None:
        """It then counts as just used."""
        if (folder := self._folder / key) not in self._sizes:
            return None
        self._sizes[folder] = self._sizes.pop(folder)
        return folder

    async def unpack(self, key: str, archive: Path) -> Path:
        with self._draft() as draft:
            await asyncio.to_thread(archives.unpack, archive, draft)
            return await self._keep(key, draft)

    async def install(self, key: str, requirement: str) -> Path:
        """From this machine's package index, and without what it requires."""
        options, environment = await asyncio.to_thread(index.uv_settings, dict(os.environ))
        with self._draft() as draft:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "uv", "pip", "install", "--quiet", *options),
                *("--no-deps", "--no-cache", f"--python={sys.executable}", f"--target={draft}"),
                *("--", requirement),
                cwd=draft,
                env=environment | {"TMPDIR": str(draft.parent)},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                output, _ = await asyncio.wait_for(process.communicate(), INSTALL_SECONDS)
            except TimeoutError:
                raise ClusterError(f"uv had not installed it after {INSTALL_SECONDS} s") from None
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            if process.returncode:
                lines = output.decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:]
                raise ClusterError(" ".join(map(str.strip, lines)))
            return await self._keep(key, draft)

    async def trim(self, keep: Collection[Path], coming: int = 0) -> None:
        """Within the setting, and with room on the disk for `coming` bytes."""
        over = sum(self._sizes.values()) - settings.size("cache")
        excess = max(over, shortfall(self._folder, coming))
        for folder in [folder for folder in self._sizes if folder not in keep]:
            if excess > 0 and folder in self._sizes:
                excess -= self._sizes.pop(folder)
                gone = folder.rename(tempfile.mkdtemp(prefix="evicted-", dir=self._folder))
                await asyncio.to_thread(shutil.rmtree, gone, ignore_errors=True)

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        scratch = Path(tempfile.mkdtemp(prefix="draft-", dir=self._folder))
        try:
            (scratch / "package").mkdir()
            yield scratch / "package"
        finally:
            asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, scratch, True)

    async def _keep(self, key: str, draft: Path) -> Path:
        size = await asyncio.to_thread(lambda: sum(p.stat().st_size for p in files_under(draft)))
        # Not in a thread, where a cancelled run would leave it unlisted.
        self._sizes[folder := draft.rename(self._folder / key)] = size  # noqa: ASYNC240
        return folder
