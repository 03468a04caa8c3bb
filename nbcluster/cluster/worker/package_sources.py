"""Where a worker gets each of a notebook's packages."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

from packaging import tags
from packaging.requirements import Requirement

from nbcluster.packages import requirements
from nbcluster.packages.environment import Environment
from nbcluster.packages.requirements import is_accelerator_library, is_framework, name_of, release
from nbcluster.protocol.packages import Catalog, Package


@cache
def _our_tags() -> frozenset[tags.Tag]:
    return frozenset(tags.sys_tags())


def fits(package: Package) -> bool:
    """Whether the notebook's own files of it would work here."""
    return any(tags.parse_tag(tag) & _our_tags() for tag in package.tags if tag.count("-") == 2)


def is_for_the_index(package: Package) -> bool:
    """Never one from a path or URL: an index may have a stranger's package of that name."""
    return package.is_public and (is_framework(package.name) or not fits(package))


@dataclass
class Comparison:
    """A notebook's packages beside this worker's own. Reading those is slow the first time."""

    theirs: Catalog
    ours: Environment
    _closures: dict[tuple[str, ...], set[str]] = field(default_factory=dict)

    @cached_property
    def differing(self) -> dict[str, Package]:
        """Those that the worker lacks, or has in another version."""
        if self.theirs.stamp == self.ours.stamp:
            return {}
        own = self.ours.catalog.packages
        return {
            name: package
            for name, package in self.theirs.packages.items()
            if name != "nbcluster" and not (name in own and _is_same(own[name], package))
        }

    def closure(self, roots: Iterable[str]) -> set[str]:
        if (key := tuple(roots)) not in self._closures:
            self._closures[key] = requirements.closure(key, self.theirs.packages)
        return self._closures[key]

    def lacking(self, roots: Iterable[str]) -> list[Package]:
        """Accelerators' libraries are left out: each goes with the build that requires it."""
        names = sorted(self.closure(roots) & self.differing.keys())
        return [self.differing[name] for name in names if not is_accelerator_library(name)]

    @cached_property
    def with_a_framework(self) -> dict[str, set[str]]:
        """For each differing package, the differing frameworks that it is or requires."""
        found = {name: {p.name for p in self.lacking([name])} for name in self.differing}
        return {name: set(filter(is_framework, needed)) for name, needed in found.items()}

    def own(self, name: str) -> Package | None:
        return self.ours.catalog.packages.get(name)

    def further(self, package: Package, extras: Iterable[str]) -> list[Requirement]:
        """What a package in the overlay requires here, beyond what the notebook's list covers."""

        def is_further(requirement: Requirement) -> bool:
            name = name_of(requirement.name)
            if is_accelerator_library(name):
                return True
            if name in self.theirs.packages or requirement.url or not requirement.marker:
                return False
            own = self.own(name)
            return not (own and requirement.specifier.contains(own.version, prereleases=True))

        return list(filter(is_further, requirements.required_by(package, set(extras))))


def _is_same(own: Package, wanted: Package) -> bool:
    if release(own.version) != release(wanted.version):
        return False
    if is_framework(wanted.name) or not (fits(wanted) and wanted.record):
        return True
    # People rebuild their own packages without raising the version.
    is_one_build = (own.version, own.tags) == (wanted.version, wanted.tags) and own.record
    return own.record == wanted.record or (wanted.is_public and not is_one_build)
