"""Everything that one cell takes to the workers: values, files and the user's modules."""

import ast
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from nbcluster.client.connect.cluster_file import looks_like_cluster_file
from nbcluster.client.submit import imports
from nbcluster.client.submit.logdirs import LOG_ROOT
from nbcluster.packages import environment
from nbcluster.packages.installation import files_under
from nbcluster.protocol.blobs import Bytes, Span, blob_of, cached_blob_of_file, read_span
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import FRAMEWORK_MODULES, MOST_LEVELS_UP, Blob, File, Framework
from nbcluster.shipping import paths
from nbcluster.shipping.inputs import InputPacker, over_limit
from nbcluster.shipping.modules import OwnModules, Uses
from nbcluster.shipping.random_state import State


class Shipment:
    def __init__(
        self,
        tree: ast.Module,
        namespace: Mapping[str, Any],
        inputs: Sequence[str],
        uploads: Sequence[str],
        limit: int,
        generators: State | None = None,
        *,
        resumes: bool = False,
    ) -> None:
        self.folder = Path.cwd()
        self._sources: dict[Blob, memoryview | Path] = {}
        packer = InputPacker(tree, namespace, inputs, limit, generators or {}, resumes=resumes)
        self.anchors = list(packer.anchors.values())
        self.sent, self.reached = packer.sent, packer.reached
        self._limit, self._size = limit, packer.size

        modules = packer.own_modules
        self.import_paths = list(map(paths.on_worker, modules.import_paths))
        # These tell which framework the cell is written for.
        used = modules.reached_from(Uses(packer.modules, packer.code_names))
        self.packages, self.code_names = _packages(used.imports), used.names
        self.nearby_packages = {name for uses in modules.uses.values() for name in uses.imports}
        imported = (value for value in list(namespace.values()) if type(value) is ModuleType)
        self.notebook_packages = _packages(module.__name__ for module in imported)
        strings = packer.strings | modules.strings
        named, parents = paths.named_paths(strings, self.folder)
        if not self.packages.isdisjoint({"lightning", "pytorch_lightning"}):
            parents.update(paths.numbered_log_folders(self.folder))
        self._places = {parent: self.folder / parent for parent in parents} | modules.files
        self._mentions = imports.Mentions(used.imports - modules.packages, used.names, strings)
        self.editables = imports.editables_of(modules.packages, environment.current())
        self._add_editables(modules)
        # It lies beside the notebook, where f"{name}.json" would match it.
        named = {path for path in named if not looks_like_cluster_file(self.folder / path)}
        for root in sorted(named | {self._upload_path(upload) for upload in uploads}):
            self._add_tree(root)
        places = {paths.on_worker(place): source for place, source in self._places.items()}
        places |= self._copies(paths.backslashed(strings, named))

        # Hashing is the slow part, so it comes after every check.
        self.parcel = packer.seal(self._hold)
        self.files = [
            self._file(place, source)
            for place, source in sorted(places.items())
            if Path(place).parts.count(os.pardir) <= MOST_LEVELS_UP
        ]

    def packages_under(self, framework: Framework) -> set[str]:
        """The installed packages that it is seen to import."""
        here = environment.current()
        mentions = replace(
            self._mentions, modules=self._mentions.modules | {*FRAMEWORK_MODULES[framework]}
        )
        return imports.packages_of(mentions, here) | self.editables

    def _add_editables(self, modules: OwnModules) -> None:
        """Their data and metadata go as files too, so an edit needs no new trainers."""
        for name in self.editables:
            installation = environment.current().installations[name]
            for module in modules.locations.keys() & set(installation.package.modules):
                for root, location in modules.locations[module]:
                    files = {p.relative_to(location.parent): p for p in files_under(location)}
                    for place, source in (files | installation.metadata_files()).items():
                        self._add_file(
                            os.path.normpath(Path(root, place)), source, f"The package {name}"
                        )

    def read(self, spans: list[Span]) -> bytes:
        return b"".join(map(self._read, spans))

    def _read(self, span: Span) -> Bytes:
        source = self._sources[span.blob]
        if isinstance(source, Path):
            return read_span(source, span)
        return source[span.offset : span.offset + span.length]

    def _hold(self, data: Bytes) -> Blob:
        self._sources[blob := blob_of(data)] = memoryview(data)
        return blob

    def _upload_path(self, upload: str) -> str:
        given = Path(upload).expanduser()
        path = self.folder / given
        if not path.exists():
            raise ClusterError(f"--upload: there is no {upload!r} in {self.folder}.")
        # No relative path leads to another of Windows's drives.
        place = os.path.relpath(path, self.folder) if path.drive == self.folder.drive else os.pardir
        if given.anchor and place.startswith(os.pardir):
            raise ClusterError(
                f"--upload: {upload!r} is outside the notebook's folder, and the workers look "
                "for an absolute path on their own disks. Give it, and read it, by a relative path."
            )
        return place

    def _add_tree(self, root: str) -> None:
        for place in paths.files_under(root, self.folder, excluded=self.folder / LOG_ROOT):
            source = self.folder / place
            # A broken link, a socket or a device is left out.
            if source.is_file() or source.is_dir():
                self._add_file(place, source, f"The path {root!r}")

    def _add_file(self, place: str, source: Path, what: str) -> None:
        if place not in self._places:
            self._places[place] = source
            self._size += source.stat().st_size if source.is_file() else 0
            if self._size > self._limit:
                raise over_limit(what, self._size, self._limit)

    def _copies(self, spellings: dict[str, str]) -> dict[str, Path]:
        """Each of these paths, and all that is below it, under its other spelling."""
        return {
            spelling + paths.on_worker(place.removeprefix(root)): self._places[place]
            for spelling, root in spellings.items()
            for place in paths.files_under(root, self.folder, excluded=self.folder / LOG_ROOT)
            if place in self._places
        }

    def _file(self, place: str, source: Path) -> File:
        status = source.stat()
        if stat.S_ISDIR(status.st_mode):
            return File(place, None)
        try:
            blob = cached_blob_of_file(source, status)
        except OSError as error:
            raise ClusterError(f"The cell names {place!r}, which cannot be read: {error}") from None
        self._sources[blob] = source
        return File(place, blob, executable=bool(status.st_mode & stat.S_IXUSR))


def _packages(modules: Iterable[str]) -> set[str]:
    return {module.partition(".")[0] for module in modules}
