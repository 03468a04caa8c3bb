"""The scheduler's blobs: inputs, checkpoints and results, on their way or waiting."""

import asyncio
import tempfile
from collections.abc import Callable, Container, Iterable
from pathlib import Path

from nbcluster import settings
from nbcluster.cluster.scheduler.sources import Sources
from nbcluster.protocol.blobs import BlobStore, Bytes, Span, shortfall
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.spec import Blob


class SchedulerBlobs:
    """Its handlers run on the scheduler's event loop, so disk work goes to a thread."""

    def __init__(self, needed: Callable[[], Iterable[Blob]], workers: Container[str]) -> None:
        self._needed = needed
        self.sources = Sources(workers)
        self._folder = tempfile.TemporaryDirectory(
            prefix="nbcluster-", dir=settings.scratch_folder()
        )
        self._blobs = BlobStore(Path(self._folder.name))
        # Blobs on their way in or out, which no run refers to yet or any longer. By holder.
        self._held: dict[str, list[Blob]] = {}
        # Those of each snapshot in the making that some rank has undertaken to send.
        self._undertaken: dict[str, dict[int, set[Blob]]] = {}
        self._given_up: dict[str, set[int]] = {}
        self._deleting = asyncio.Lock()

    def close(self) -> None:
        self._folder.cleanup()

    def hold(self, holder: str, blobs: list[Blob]) -> list[Blob]:
        """Returns what it held before."""
        before = self._held.pop(holder, [])
        if blobs:
            self._held[holder] = blobs
        return before

    def release(self, prefix: str) -> None:
        """For a kernel or worker that has gone, and all that it held."""
        for holder in [h for h in self._held if h == prefix or h.startswith(f"{prefix} ")]:
            del self._held[holder]
            self._blobs.drop_drafts(holder)

    def give_up(self, run: str, number: int) -> set[Blob]:
        self._given_up.setdefault(run, set()).add(number)
        return self._undertaken.get(run, {}).pop(number, set())

    def forget_drafts(self, run: str, up_to: int | None = None) -> set[Blob]:
        if up_to is None:
            self._given_up.pop(run, None)
        drafts = self._undertaken.pop(run, {})
        if later := {n: blobs for n, blobs in drafts.items() if up_to is not None and n > up_to}:
            self._undertaken[run] = later
        return set().union(*drafts.values())

    async def missing(self, sender: str, blobs: bytes) -> bytes:
        wanted = decode(blobs, list[Blob])
        async with self._deleting:
            self.hold(sender, wanted)
            return await self._await(wanted)

    async def undertake(
        self, run: str, number: int, blobs: bytes, is_current: Callable[[], bool]
    ) -> bytes:
        """Those of a snapshot's blobs that are missing, and that no other rank is sending."""
        async with self._deleting:
            if not is_current() or number in self._given_up.get(run, ()):
                return encode([])
            taken = self._undertaken.setdefault(run, {}).setdefault(number, set())
            new = [blob for blob in decode(blobs, list[Blob]) if blob not in taken]
            taken.update(new)
            return await self._await(new)

    async def _await(self, blobs: list[Blob]) -> bytes:
        """Those that are missing, once there is room for them."""
        if missing := await asyncio.to_thread(self._blobs.missing, blobs):
            coming = sum(blob.size for blob in missing)
            # Every rank comes here, and listing what is kept takes longer with each rank.
            if await asyncio.to_thread(shortfall, self._blobs.folder, coming) > 0:
                gone = await asyncio.to_thread(self._blobs.make_room, coming, self._kept())
                self.sources.forget(gone)
        return encode(missing)

    def has(self, blob: Blob) -> bool:
        return not self._blobs.missing([blob])

    async def read(self, spans: bytes) -> bytes:
        return await asyncio.to_thread(self._blobs.read, decode(spans, list[Span]))

    def read_here(self, spans: list[Span]) -> bytes:
        """For a thread of the scheduler's own."""
        return self._blobs.read(spans)

    async def write(self, sender: str, spans: bytes, data: Bytes) -> None:
        try:
            await asyncio.to_thread(self._blobs.write, sender, decode(spans, list[Span]), data)
        except OSError as error:
            self._blobs.drop_drafts(sender)
            raise OSError(error.errno, error.strerror, self._folder.name) from None

    async def discard(self, blobs: Iterable[Blob]) -> None:
        """At once, so that old checkpoints do not push inputs out of the cache."""
        async with self._deleting:
            gone = set(blobs) - self._kept()
            self.sources.forget(blob.digest for blob in gone)
            await asyncio.to_thread(self._blobs.discard, gone)

    async def trim(self) -> None:
        async with self._deleting:
            gone = await asyncio.to_thread(self._blobs.trim, settings.size("cache"), self._kept())
            self.sources.forget(gone)

    def _kept(self) -> set[Blob]:
        drafts = (blobs for run in self._undertaken.values() for blobs in run.values())
        return set(self._needed()).union(*self._held.values(), *drafts)
