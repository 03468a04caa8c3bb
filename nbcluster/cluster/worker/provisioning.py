"""Getting a run the packages that its notebook has, and this worker has not."""

import asyncio
import re
import socket
import sys
import sysconfig
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path

from distributed import Worker
from packaging.requirements import Requirement

from nbcluster import settings
from nbcluster.cluster.worker.devices import has_tpu
from nbcluster.cluster.worker.package_cache import PackageCache
from nbcluster.cluster.worker.package_sources import Comparison, fits, is_for_the_index
from nbcluster.cluster.worker.spreading import Spreader
from nbcluster.packages import archives, environment
from nbcluster.packages.installation import Installation
from nbcluster.packages.requirements import is_accelerator_library, is_framework, name_of, release
from nbcluster.protocol.blobs import BlobStore, blob_of
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.message import decode
from nbcluster.protocol.packages import Archive, Catalog, Package
from nbcluster.protocol.spec import Blob, Needs

# An index that has just failed is not tried again at every cell, nor one that is out of reach for
# every package, since each try may take minutes.
RETRY_SECONDS, UNREACHABLE_SECONDS = 120, 1800
_UNREACHABLE = re.compile("Request failed|error sending request|timed out|dns error")
_NOTEBOOKS_KEPT = 64


@dataclass
class Provision:
    """What one run has been given on this worker."""

    run: str
    needs: Needs
    comparison: Comparison
    say: Callable[[str], None]
    make_room: Callable[[int], Awaitable[None]]
    # The overlay's packages, by their folders in the cache.
    folders: dict[Path, Package] = field(default_factory=dict)
    # By name: why it is not here. If the worker has another version, that is used.
    problems: dict[str, str] = field(default_factory=dict)
    # All that it has been asked for, and what those require.
    imported: set[str] = field(default_factory=set)

    @cached_property
    def builds(self) -> dict[str, str]:
        """By name, which installation each package is."""
        edits, packages = self.needs.contents, self.comparison.theirs.packages
        return {
            name: f"{each.version} {each.record} {edits.get(name) if each.is_editable else ''}"
            for name, each in packages.items()
            if name not in self.needs.with_files
        }

    def has(self, name: str) -> bool:
        return any(package.name == name for package in self.folders.values())


class Provisioner:
    def __init__(
        self, worker: Worker, blobs: BlobStore, spreader: Spreader, folder: Path, *, has_gpus: bool
    ) -> None:
        self._worker, self._blobs, self._has_gpus = worker, blobs, has_gpus
        self._spreader, self.cache = spreader, PackageCache(folder)
        # Ranks of one run want the same packages at the same time.
        self._getting = asyncio.Lock()
        # By requirement, or None for the whole index.
        self._failures: dict[str | None, tuple[float, str]] = {}
        self._comparisons: dict[Blob, Comparison] = {}

    async def lacking(self, needs: bytes) -> list[str]:
        """What the notebook should send ahead."""
        wanted: Needs = decode(needs, Needs)
        comparison = await self.compare(wanted)
        packages = comparison.lacking(wanted.packages)
        # A framework is sent only when it is asked for, so that its size is said first.
        names = {each.name for each in packages if fits(each) and not is_framework(each.name)}
        return sorted(names - set(wanted.with_files))

    async def compare(self, needs: Needs) -> Comparison:
        ours, known = await asyncio.to_thread(environment.current), self._comparisons
        comparison = known.pop(needs.catalog, None)
        if comparison is None or comparison.ours is not ours:
            # The scheduler would not wait for as long as a peer may take to fail.
            await self._spreader.fetch([needs.catalog], 0, trusts_peers=False)
            catalog = decode(bytes(self._blobs.open(needs.catalog)), Catalog)
            comparison = Comparison(catalog, ours)
            # It reads what the rest rely on.
            await asyncio.to_thread(getattr, comparison, "with_a_framework")
        known[needs.catalog] = comparison
        if len(known) > _NOTEBOOKS_KEPT:
            del known[next(iter(known))]
        return comparison

    async def provide(self, provision: Provision, roots: Iterable[str]) -> None:
        comparison = provision.comparison
        provision.imported |= comparison.closure(roots)
        skipped = {*provision.needs.with_files, *provision.problems}
        lacking = [p for p in comparison.lacking(roots) if p.name not in skipped]
        if lacking := [package for package in lacking if not provision.has(package.name)]:
            async with self._getting:
                await self._get(provision, lacking)
                await self.cache.trim(provision.folders)

    async def _get(self, provision: Provision, packages: list[Package]) -> None:
        reasons: dict[str, list[str]] = {package.name: [] for package in packages}
        further: list[Requirement] = []
        for_jax = "[tpu]" if has_tpu() else "[cuda12]" * self._has_gpus
        extras = {"tensorflow": "[and-cuda]" * self._has_gpus, "jax": for_jax}
        for package in filter(is_for_the_index, packages):
            pin = f"{package.name}{extras.get(package.name, '')}=={release(package.version)}"
            # Once the notebook's own copy is here, that will do.
            if not self.cache.find(provision.needs.contents.get(package.name, "?")):
                further.append(Requirement(pin))
        reasons |= await self._from_the_index(provision, further)
        sent = [each for each in packages if fits(each) and not provision.has(each.name)]
        while sent:
            for name, reason in (await self._from_the_notebook(provision, sent)).items():
                reasons.setdefault(name, []).append(reason)
            arrived = [package for package in sent if provision.has(package.name)]
            further = [r for each in arrived for r in provision.comparison.further(each, ())]
            # The notebook's build of a framework needs the notebook's libraries.
            theirs = provision.comparison.theirs.packages
            named = {name_of(requirement.name) for requirement in further}
            sent = [theirs[name] for name in sorted(named & theirs.keys() - reasons.keys())]
            reasons |= {package.name: [] for package in sent}
            others = [each for each in further if name_of(each.name) not in theirs]
            reasons |= await self._from_the_index(provision, others)
        for name, causes in reasons.items():
            if not provision.has(name):
                provision.problems[name] = _problem(provision.comparison, name, causes)

    async def _from_the_index(
        self, provision: Provision, todo: list[Requirement]
    ) -> dict[str, list[str]]:
        """With what each requires on this platform. Returns the reasons of those that failed."""
        reasons, seen = {}, set()
        while todo:
            requirement = todo.pop(0)
            name, pin = name_of(requirement.name), f"{requirement.name}{requirement.specifier}"
            if (wanted := (name, *sorted(requirement.extras))) in seen or name in reasons:
                continue
            seen.add(wanted)
            try:
                found = (f for f, package in provision.folders.items() if package.name == name)
                folder = next(found, None) or await self._install(provision, name, pin)
            except ClusterError as error:
                reasons[name] = [f"its package index did not give it ({error})"]
                continue
            provision.folders[folder] = package = await asyncio.to_thread(_package_in, folder)
            todo += provision.comparison.further(package, requirement.extras)
        return reasons

    async def _install(self, provision: Provision, name: str, pin: str) -> Path:
        if folder := self.cache.find(key := f"index-{blob_of(pin.encode()).digest}"):
            return folder
        for until, reason in filter(None, map(self._failures.get, (pin, None))):
            if time.monotonic() < until:
                raise ClusterError(reason)
        if not is_accelerator_library(name):
            provision.say(f"Installing {pin} from the workers' package index, for this notebook.")
        await provision.make_room(0)
        try:
            return await self.cache.install(key, pin)
        except ClusterError as error:
            is_down = _UNREACHABLE.search(str(error))
            until = time.monotonic() + (UNREACHABLE_SECONDS if is_down else RETRY_SECONDS)
            self._failures[None if is_down else pin] = until, str(error)
            raise

    async def _from_the_notebook(
        self, provision: Provision, packages: list[Package]
    ) -> dict[str, str]:
        """Returns the reasons of those that did not come."""
        wanted, reasons = {}, {}
        for package in packages:
            if folder := self.cache.find(provision.needs.contents.get(package.name, "?")):
                provision.folders[folder] = package
            else:
                wanted[package.name] = package
        ask = partial(self._worker.scheduler.nbcluster_archives, run=provision.run)
        answers = decode(await ask(names=list(wanted)), dict[str, Archive | str]) if wanted else {}
        for name, answer in answers.items():
            if isinstance(answer, str):
                reasons[name] = answer
            else:
                folder = self.cache.find(answer.content) or await self._unpack(provision, answer)
                provision.folders[folder] = wanted[name]
        return reasons

    async def _unpack(self, provision: Provision, archive: Archive) -> Path:
        await provision.make_room(archive.blob.size)
        await self._spreader.fetch([archive.blob], settings.seconds("stall-timeout"))
        try:
            path = self._blobs.path(archive.blob)
            await provision.make_room(await asyncio.to_thread(archives.unpacked_size, path))
            return await self.cache.unpack(archive.content, path)
        finally:
            # It stays only for other workers to fetch.
            self._blobs.demote(archive.blob)


@lru_cache(maxsize=1024)
def _package_in(folder: Path) -> Package:
    return Installation(next(folder.glob("*.dist-info"))).package


def _problem(comparison: Comparison, name: str, reasons: list[str]) -> str:
    package, own = comparison.theirs.packages.get(name), comparison.own(name)
    if package and not fits(package):
        built = f"for {package.tags[0]}" if package.tags else "against libraries of its machine"
        reasons = [f"the notebook's is built {built}", *reasons]
        reasons += [] if package.is_public else ["it came from a path or URL, not from an index"]
    pin = f"{name}=={release(package.version)}" if package else name
    fix = f"Give it an index that has it, in pip's settings, or run `pip install {pin}` there"
    if package and not package.is_public:
        fix = f"Install it from its source there, with {sys.executable}"
    if package and fits(package) and not is_framework(name):
        fix = "Run the cell again, with an import of it, or install it there"
    result = f"uses its own {own} in place of" if own else "cannot get"
    return (
        f"The worker on {socket.gethostname()} ({sysconfig.get_platform()}) {result} "
        f"{package or name}: {'; '.join(reasons)}. {fix}."
    )
