"""Packages on their way from a kernel to the workers that lack them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from distributed import Scheduler

from nbcluster import settings
from nbcluster.cluster.scheduler.blob_store import SchedulerBlobs
from nbcluster.cluster.scheduler.instructions import Instruction, Publish
from nbcluster.cluster.scheduler.state import ClusterState
from nbcluster.protocol.events import PackagesWanted
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.packages import Archive
from nbcluster.protocol.spec import Blob

ROUND_SECONDS = 0.05
# For an attached kernel to speak up, when the run's own has gone.
_ATTACHED_SECONDS = 3


@dataclass
class _Offers:
    """What kernels have said of one run's packages."""

    contents: dict[str, str]
    refusals: dict[str, str] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)
    # How often a kernel has shown that it is at work on them.
    signs: int = 0


class PackageExchange:
    def __init__(
        self,
        scheduler: Scheduler,
        state: ClusterState,
        blobs: SchedulerBlobs,
        do: Callable[[list[Instruction]], None],
    ) -> None:
        self._scheduler, self._state, self._blobs, self._do = scheduler, state, blobs, do
        self._archives: dict[str, Blob] = {}
        self._offers: dict[str, _Offers] = {}

    async def lacking(self, needs: bytes) -> list[str]:
        """What some worker would want sent. One that does not answer can still ask later."""

        async def ask(worker: str) -> list[str]:
            with contextlib.suppress(Exception):
                asking = self._scheduler.rpc(worker).nbcluster_lacking(needs=needs)
                return list(await asyncio.wait_for(asking, settings.seconds("connect-timeout")))
            return []

        answers = await asyncio.gather(*map(ask, self._state.workers))
        return sorted({name for names in answers for name in names})

    def unarchived(self, contents: list[str]) -> list[str]:
        return [content for content in contents if not self._has(content)]

    def wanted(self, run: str, names: list[str]) -> list[str]:
        """Those that a worker still waits for."""
        offers = self._offers_of(run)
        return sorted(offers.asked & self._absent(offers, names)) if offers else []

    def offer(
        self, run: str, contents: dict[str, str], archives: bytes, refusals: dict[str, str]
    ) -> None:
        """With nothing in it, it says that the kernel is still packing or sending."""
        self._archives |= {each.content: each.blob for each in decode(archives, list[Archive])}
        if offers := self._offers_of(run):
            offers.contents |= contents
            offers.refusals |= refusals
            offers.signs += 1

    async def archives(self, run: str, names: list[str]) -> bytes:
        """Each package's archive, or the reason why there is none. It waits for the kernel."""
        quiet, signs = 0.0, None
        while (offers := self._offers_of(run)) and (absent := self._absent(offers, names)):
            if new := sorted(absent - offers.asked):
                offers.asked.update(new)
                self._do([Publish(run, PackagesWanted(new))])
            spec = self._state.runs[run].spec
            is_there = offers.signs or spec.kernel in self._state.kernels
            quiet, signs = 0 if signs != offers.signs else quiet + ROUND_SECONDS, offers.signs
            if quiet > (spec.limits.stall_seconds if is_there else _ATTACHED_SECONDS):
                break
            await asyncio.sleep(ROUND_SECONDS)
        offers = offers or _Offers({})
        offers.asked.difference_update(names)
        return encode({name: self._answer(offers, name) for name in names})

    def needed_blobs(self) -> Iterator[Blob]:
        self._offers = {run: o for run, o in self._offers.items() if run in self._state.runs}
        for offers in filter(None, map(self._offers_of, self._state.runs)):
            yield from filter(None, map(self._archives.get, offers.contents.values()))

    def _offers_of(self, run: str) -> _Offers | None:
        live = self._state.runs.get(run)
        if not (live and live.spec.needs):
            return None
        return self._offers.setdefault(run, _Offers(dict(live.spec.needs.contents)))

    def _has(self, content: str) -> bool:
        if content in self._archives and not self._blobs.has(self._archives[content]):
            del self._archives[content]
        return content in self._archives

    def _absent(self, offers: _Offers, names: list[str]) -> set[str]:
        waiting = set(names) - offers.refusals.keys()
        return {name for name in waiting if not self._has(offers.contents.get(name, ""))}

    def _answer(self, offers: _Offers, name: str) -> Archive | str:
        if self._has(content := offers.contents.get(name, "")):
            return Archive(content, self._archives[content])
        return offers.refusals.get(name, "no notebook that has it is following the run")
