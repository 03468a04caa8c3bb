"""Getting blobs from other workers, and passing them on while they are still arriving.

The scheduler has every blob that is asked for, so whatever goes wrong costs only time.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field

from distributed import Worker

from nbcluster import settings
from nbcluster.protocol.blobs import BATCH_BYTES, BlobStore, Bytes, Route, Routes, Span, batches
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.spec import Blob

logger = logging.getLogger(__name__)

# Less than this comes straight from the scheduler, which is no more work than naming a peer.
SMALLEST_SPREAD = 2**16
# For how long a peer that did not answer is left alone.
AVOID_SECONDS = 300
_ABSENT, _NOT_YET, _STALLED = "absent", "not yet", "stalled"


@dataclass
class _Fetch:
    # Its drafts are under this name.
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Its place among all of the cluster's fetches, once the scheduler has said.
    turn: int = 0
    received: dict[Blob, int] = field(default_factory=dict)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Spreader:
    def __init__(self, worker: Worker, blobs: BlobStore) -> None:
        self._worker, self._blobs = worker, blobs
        self._coming: dict[Blob, _Fetch] = {}
        self._avoided_until: dict[str, float] = {}

    async def fetch(
        self, blobs: Iterable[Blob], patience: float, *, trusts_peers: bool = True
    ) -> None:
        """`patience` is how long a peer may stay silent."""
        # Small ones first, so that a run which shares only those need not wait for the rest.
        wanted = sorted(blobs, key=lambda blob: blob.size)
        while wanted := await asyncio.to_thread(self._blobs.missing, wanted):
            if not (own := [blob for blob in wanted if blob not in self._coming]):
                # Another rank of this worker is fetching them.
                while other := self._coming.get(wanted[0]):
                    await other.changed.wait()
                continue
            try:
                await self._fetch(own, patience, trusts_peers)
            except ClusterError:
                if not trusts_peers:
                    raise
                logger.warning("A blob arrived damaged. Fetching it from the scheduler")
                trusts_peers = False
            else:
                fetched = set(own)
                wanted = [blob for blob in wanted if blob not in fetched]

    async def serve(self, spans: bytes, turn: int, seconds: float | None = None) -> bytes | str:
        """A fetch waits only for those with an earlier turn, so none can wait in a circle.

        It answers within `seconds`, since a silent worker is taken for a broken one.
        """
        wanted: list[Span] = decode(spans, list[Span])
        if sum(span.length for span in wanted) > BATCH_BYTES or not all(map(_is_inside, wanted)):
            return _ABSENT
        if fetch := self._yet_to_bring(wanted):
            if fetch.turn > turn:
                return _ABSENT
            try:
                async with asyncio.timeout(seconds):
                    await fetch.changed.wait()
            except TimeoutError:
                return _STALLED
            if self._yet_to_bring(wanted):
                return _NOT_YET
        drafts = {s.blob: self._coming[s.blob].name for s in wanted if s.blob in self._coming}
        try:
            return await asyncio.to_thread(self._blobs.read_arriving, wanted, drafts)
        except (OSError, ValueError):
            return _ABSENT

    def _yet_to_bring(self, spans: list[Span]) -> _Fetch | None:
        for span in spans:
            fetch = self._coming.get(span.blob)
            if fetch and fetch.received.get(span.blob, -1) < span.offset + span.length:
                return fetch
        return None

    async def _fetch(self, blobs: list[Blob], patience: float, trusts_peers: bool) -> None:
        # Before the scheduler hears of it, and sends others here.
        self._coming |= dict.fromkeys(blobs, fetch := _Fetch())
        try:
            routes = [Route([], list(range(len(blobs))))]
            if sum(blob.size for blob in blobs) >= SMALLEST_SPREAD:
                answer = await self._worker.scheduler.nbcluster_route(
                    worker=self._worker.contact_address, blobs=encode(blobs)
                )
                given: Routes = decode(answer, Routes)
                fetch.turn, routes = given.turn, given.routes
                fetch.announce()
            for route in sorted(routes, key=lambda each: sum(blobs[i].size for i in each.blobs)):
                peers = list(route.peers) if trusts_peers else []
                for spans in batches(blobs[index] for index in route.blobs):
                    data = await self._read(spans, peers, fetch.turn, patience)
                    await asyncio.to_thread(self._blobs.write, fetch.name, spans, data)
                    fetch.received |= {span.blob: span.offset + span.length for span in spans}
                    fetch.announce()
        except BaseException:
            self._blobs.drop_drafts(fetch.name)
            raise
        finally:
            for blob in blobs:
                del self._coming[blob]
            fetch.announce()

    async def _read(self, spans: list[Span], peers: list[str], turn: int, patience: float) -> Bytes:
        """A peer whose own fetch has stalled is taken out of `peers`."""
        request = {"op": "nbcluster_serve", "spans": encode(spans), "turn": turn}
        request["seconds"] = patience / 2
        for peer in list(peers):
            if time.monotonic() < self._avoided_until.get(peer, 0):
                continue
            try:
                while (answer := await self._call(peer, request, patience)) == _NOT_YET:
                    pass
            except OSError as error:
                logger.warning(
                    "Could not fetch from the worker %s, so going round it: %r", peer, error
                )
                self._avoided_until[peer] = time.monotonic() + AVOID_SECONDS
                continue
            if answer == _STALLED:
                peers.remove(peer)
            elif isinstance(answer, Bytes) and len(answer) == sum(span.length for span in spans):
                return answer
        data: Bytes = await self._worker.scheduler.nbcluster_read(spans=encode(spans))
        return data

    async def _call(self, peer: str, request: dict[str, object], patience: float) -> object:
        """Dask's own call has no time limit, and if cancelled it waits to close in good order."""
        pool = self._worker.rpc
        # Not `wait_for`, which before Python 3.12 may swallow a cancellation.
        async with asyncio.timeout(settings.seconds("connect-timeout")):
            comm = await pool.connect(peer)
        try:
            async with asyncio.timeout(patience):
                await comm.write(dict(request))
                return await comm.read()
        except BaseException:
            comm.abort()
            raise
        finally:
            pool.reuse(peer, comm)


def _is_inside(span: Span) -> bool:
    return 0 <= span.offset <= span.offset + span.length <= span.blob.size
