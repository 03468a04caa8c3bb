"""Packages' names, and what each requires on this machine."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from nbcluster.protocol.packages import Package

# The same release under another name. A worker's own build suits its machine best.
_TENSORFLOW_BUILDS = re.compile("tensorflow-(cpu|cpu-aws|aarch64|intel|macos|rocm|tpu)")
_ACCELERATOR_LIBRARIES = re.compile("nvidia-(?!ml-py).*|cuda-.*|(pytorch-)?triton.*|libtpu.*")
_FRAMEWORKS = re.compile("tensorflow|tf-nightly.*|torch(vision|audio|codec)?|jax|jaxlib|jax-cuda.*")


def name_of(written: str) -> str:
    name = canonicalize_name(written)
    return "tensorflow" if _TENSORFLOW_BUILDS.fullmatch(name) else name


def is_accelerator_library(name: str) -> bool:
    return bool(_ACCELERATOR_LIBRARIES.fullmatch(name))


def is_framework(name: str) -> bool:
    """These are large, and have a build for each kind of machine."""
    return bool(_FRAMEWORKS.fullmatch(name)) or is_accelerator_library(name)


def release(version: str) -> str:
    """Without a build's own suffix, as in 2.9.0+cpu."""
    return version.partition("+")[0]


def required_by(package: Package, extras: Collection[str] = ()) -> Iterator[Requirement]:
    for line in package.requires:
        # Most lines are of extras, and parsing is slow.
        if extras or not re.search(r";.*\bextra\b", line):
            yield from _if_it_applies(line, frozenset(extras))


@cache
def _if_it_applies(line: str, extras: frozenset[str]) -> list[Requirement]:
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return []
    marker = requirement.marker
    applies = not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras))
    return [requirement] if applies else []


def closure(roots: Iterable[str], packages: Mapping[str, Package]) -> set[str]:
    """Those of `packages` that these are, or require. nbcluster's own needs are not a cell's."""
    todo, seen = [(name, frozenset[str]()) for name in roots], set()
    while todo:
        name, extras = wanted = todo.pop()
        if wanted not in seen and name in packages and name != "nbcluster":
            seen.add(wanted)
            needed = required_by(packages[name], extras)
            todo += ((name_of(each.name), frozenset(each.extras)) for each in needed)
    return {name for name, _ in seen}
