"""The packages that this process could import now."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import xxhash

from nbcluster.packages.installation import Installation
from nbcluster.protocol.packages import Catalog

SITE_FOLDERS = ("site-packages", "dist-packages")

_reading = threading.Lock()


@dataclass
class Environment:
    # Metadata folders in the order of sys.path, each with the time of its making.
    listing: tuple[tuple[str, int], ...]

    @cached_property
    def stamp(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr(self.listing).encode())

    @cached_property
    def installations(self) -> dict[str, Installation]:
        found: dict[str, Installation] = {}
        with _reading:
            for installation in (_installation(*entry) for entry in self.listing):
                # One that is broken, or is being installed just now, is not worth a cell's failure.
                with contextlib.suppress(OSError, ValueError, KeyError):
                    name = installation.package.name
                    # On Windows, `tensorflow` has no code, and only requires a build that has.
                    if name and not (name in found and found[name].package.modules):
                        found[name] = installation
        return found

    @cached_property
    def catalog(self) -> Catalog:
        packages = {name: each.package for name, each in self.installations.items()}
        return Catalog(packages, self.stamp)

    @cached_property
    def providers(self) -> dict[str, list[str]]:
        """The packages that have each module."""
        found: dict[str, list[str]] = {}
        for package in self.catalog.packages.values():
            for module in package.modules:
                found.setdefault(module, []).append(package.name)
        return found


def current() -> Environment:
    """Quick: it lists folders, and reads only what is new, once that is asked for."""
    folders = dict.fromkeys(Path(folder).absolute() for folder in sys.path)
    return _environment(tuple(entry for folder in folders for entry in sorted(_listed(folder))))


def _listed(folder: Path) -> Iterator[tuple[str, int]]:
    # Elsewhere an egg-info is only what a build has left behind.
    kinds = (".dist-info", ".egg-info") if folder.name in SITE_FOLDERS else (".dist-info",)
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            # pip puts a tilde on what it is about to remove.
            if entry.name.endswith(kinds) and entry.name[0] != "~":
                yield entry.path, entry.stat().st_mtime_ns


@lru_cache(maxsize=2)
def _environment(listing: tuple[tuple[str, int], ...]) -> Environment:
    return Environment(listing)


@lru_cache(maxsize=4096)
def _installation(folder: str, version: int) -> Installation:
    return Installation(Path(folder))
