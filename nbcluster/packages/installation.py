"""One installed distribution, read from its metadata folder."""

import csv
import json
import os
import re
import sys
from collections.abc import Iterator
from email.parser import HeaderParser
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import xxhash

from nbcluster.packages.requirements import name_of
from nbcluster.protocol.packages import Package

ANYWHERE = "py3-none-any"
COMPILED = (".so", ".pyd", ".dylib")
# Installers differ in all else that they record: scripts, bytecode and notes of their own.
_HASHED = re.compile(r"^(?!\.\.|[^/]*-info/(?!entry_points)).*,sha256=.*", re.MULTILINE)
_MODULE_FILE = re.compile(r"^(\w[\w/]*)(?:\.py|\.pyc|(?:\.[\w-]+)?\.(?:so|pyd)),", re.MULTILINE)
_NOTES = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json", "uv_build.json")


class Installation:
    def __init__(self, folder: Path) -> None:
        self.folder, self.root = folder, folder.parent

    @cached_property
    def package(self) -> Package:
        head = (self._read("METADATA") or self._read("PKG-INFO")).partition("\n\n")[0]
        fields, record = HeaderParser().parsestr(head), self._read("RECORD")
        hashed = sorted(_HASHED.findall(record))
        if self.project:
            # Only the very same installation shows the same sources.
            hashed = [str(self.folder), str(self.folder.stat().st_mtime_ns)]
        return Package(
            name_of(fields.get("Name", "")),
            fields.get("Version", ""),
            self._modules,
            fields.get_all("Requires-Dist", []),
            self._read("entry_points.txt"),
            self._tags(),
            xxhash.xxh3_64_hexdigest("".join(hashed).encode()) if hashed else "",
            # conda's record the folder that its own builders used.
            is_public=not self._read("direct_url.json") or self._installer == "conda",
            is_editable=self.project is not None,
        )

    @cached_property
    def project(self) -> Path | None:
        """The source folder of an editable install."""
        origin = json.loads(self._read("direct_url.json") or "{}")
        is_editable = origin.get("dir_info", {}).get("editable")
        return Path(url2pathname(urlparse(origin["url"]).path)) if is_editable else None

    def files(self) -> dict[str, Path]:
        """All that a worker needs of it, by place. Scripts are made anew there."""
        found = self.metadata_files()
        if self.project or not self._read("RECORD"):
            for module in self._modules:
                for source in self._sources(module):
                    root = source.parents[module.count(".")]
                    found |= {p.relative_to(root).as_posix(): p for p in files_under(source)}
            return found
        for place, *_ in filter(None, csv.reader(self._read("RECORD").splitlines())):
            top = place.partition("/")[0].removesuffix(".py")
            # A backport must not hide the standard library.
            is_wanted = top not in ("", os.pardir, self.folder.name, *sys.stdlib_module_names)
            if is_wanted and "__pycache__" not in place and (self.root / place).is_file():
                found[place] = self.root / place
        return found

    def metadata_files(self) -> dict[str, Path]:
        kept = (path for path in files_under(self.folder) if path.name not in _NOTES)
        return {path.relative_to(self.root).as_posix(): path for path in kept}

    def _read(self, name: str) -> str:
        try:
            return (self.folder / name).read_text("utf-8", errors="replace")
        except OSError:
            return ""

    @cached_property
    def _modules(self) -> list[str]:
        listed = self._read("top_level.txt").split()
        if not self.project:
            return _outermost(_MODULE_FILE.findall(self._read("RECORD"))) or listed
        # Build back ends agree only on where the project is.
        if listed or self._sources(namesake := self.folder.name.partition("-")[0]):
            return listed or [namesake]
        folders = (folder for folder in map(Path, sys.path) if folder.is_relative_to(self.project))
        places = (p for f in (self.project / "src", self.project, *folders) for p in f.glob("*/"))
        found = {place.name for place in places if (place / "__init__.py").is_file()}
        return sorted(filter(self._sources, found - {"tests", "test"}))

    def _sources(self, module: str) -> list[Path]:
        if not self.project:
            place = self.root.joinpath(*module.split("."))
            return [p for p in (place, *place.parent.glob(f"{place.name}.*")) if _is_code(p)]
        try:
            spec = find_spec(module)
        except (ImportError, ValueError):
            return []
        places = spec and (spec.submodule_search_locations or [spec.origin or ""])
        return [path for path in map(Path, places or []) if path.is_relative_to(self.project)]

    @property
    def _installer(self) -> str:
        return self._read("INSTALLER").strip()

    def _tags(self) -> list[str]:
        tags = re.findall(r"^Tag: *(\S+)", self._read("WHEEL"), re.MULTILINE)
        if tags and self._installer in ("pip", "uv"):
            return tags
        # What conda or the system has compiled is linked to their own libraries.
        is_own = not tags or self._installer in ("conda", "debian", "rpm", "")
        is_compiled = any(place.endswith(COMPILED) for place in self.files())
        return [] if is_own and is_compiled else tags or [ANYWHERE]


def files_under(place: Path) -> Iterator[Path]:
    """Without bytecode and hidden files, such as a repository or a `.env`."""
    if place.is_file():
        yield place
    for parent, folders, names in os.walk(place):
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        paths = (Path(parent, name) for name in names if name[0] != ".")
        yield from filter(Path.is_file, paths)


def _is_code(path: Path) -> bool:
    return path.suffix in (".py", *COMPILED) if path.suffix else path.is_dir()


def _outermost(files: list[str]) -> list[str]:
    """From modules' paths. Distributions share a namespace package, so it is none's own."""
    known, found = set(files), set()
    for parts in (file.split("/") for file in files if "__pycache__" not in file):
        for depth in range(1, len(parts) + 1):
            prefix = "/".join(parts[:depth])
            if depth == len(parts) or f"{prefix}/__init__" in known:
                found.add(prefix.replace("/", "."))
                break
    return sorted(found)
