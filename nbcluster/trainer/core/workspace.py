"""The trainer's stand-in for the notebook's folder."""

import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.spec import MOST_LEVELS_UP, Blob, File, RunSpec
from nbcluster.trainer.core import own_imports

Stamp = tuple[int, int] | None


class Workspace:
    """Each rank has its own, so all can write a file and read it back. Rank 0's is sent home."""

    def __init__(self, scratch: Path, blobs: BlobStore) -> None:
        self.scratch = scratch
        self._root = scratch.resolve() / "files"
        # Nested, so that a path such as ../data stays inside the root.
        self.folder = self._root.joinpath(*["parent"] * (MOST_LEVELS_UP - 1), "notebook")
        # The folder and those above it, each with the way to it.
        above = [self.folder, *self.folder.parents][: MOST_LEVELS_UP + 1]
        self._ancestors = {str(path): "../" * level for level, path in enumerate(above)}
        self._blobs = blobs
        self._laid: dict[str, tuple[File, Stamp]] = {}
        self._copied: dict[tuple[Path, Stamp], Blob] = {}
        # Rank 0's files. A checkpoint names them, or once restored they would seem this rank's own.
        self.received: set[str] = set()
        self._imports = own_imports.OwnImports(self._root, self.folder)
        sys.dont_write_bytecode = True

    def enter(self, spec: RunSpec) -> None:
        """Make the folder hold exactly the run's files. Untouched ones are not copied again."""
        laid, self._laid, self._copied = self._laid, {}, {}
        self.received = set()
        shutil.rmtree(self.scratch / "copies", ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        os.chdir(self.folder)
        wanted = {file.path: file for file in spec.files}
        current = set()
        for path, stamp in reversed(list(self._entries())):
            if stamp is None:
                if not any(os.scandir(path)):
                    os.rmdir(path)
            elif laid.get(path) == (wanted.get(path), stamp):
                current.add(path)
            else:
                os.unlink(path)
        for path in wanted.keys() - current:
            self._lay(wanted[path])
        self._laid = {
            path: (wanted.get(path, File(path, None)), stamp) for path, stamp in self._entries()
        }
        self._imports.reset(spec.import_paths, spec.files)

    def contains(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._root)

    def stamps(self) -> dict[str, Stamp]:
        return dict(self._entries())

    def laid_stamps(self) -> dict[str, Stamp]:
        return {path: stamp for path, (_, stamp) in self._laid.items()}

    def changes(
        self,
        *,
        skip: Collection[str] = (),
        since: dict[str, Stamp] | None = None,
        store: Callable[[Path, Stamp], Blob] | None = None,
    ) -> list[File]:
        """What the cell wrote, then what it deleted, innermost first."""
        files = []
        before = self.laid_stamps() if since is None else since
        entries = self.stamps()
        for path, stamp in entries.items():
            source = self.folder / path
            if (path in before and before[path] == stamp) or str(source) in skip:
                continue
            if stamp is None:
                files.append(File(path, None))
            elif source.is_file():
                blob = store(source, stamp) if store else self._blobs.add_file(source)
                files.append(File(path, blob, executable=bool(source.stat().st_mode & 0o100)))
        gone = sorted(before.keys() - entries.keys(), reverse=True)
        return files + [File(path, None, deleted=True) for path in gone]

    def save_changes(self, since: dict[str, Stamp], store: BlobStore) -> list[File]:
        """For a checkpoint. A file is copied once, however many checkpoints hold it."""
        copies, known = BlobStore(self.scratch / "copies"), self._copied
        current: dict[tuple[Path, Stamp], Blob] = {}

        def copy(source: Path, stamp: Stamp) -> Blob:
            blob = current[source, stamp] = known.get((source, stamp)) or copies.add_file(source)
            if store.missing([blob]):
                store.path(blob).hardlink_to(copies.path(blob))
            return blob

        files = self.changes(since=since, store=copy)
        self._copied = current
        copies.trim(0, current.values())
        return files

    def restore(self, files: list[File]) -> None:
        """Make the changes of an earlier pass again. Files that are open for writing stay so."""
        for file in files:
            target = self.folder / file.path
            if not file.deleted:
                self._lay(file)
            elif target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            else:
                target.unlink(missing_ok=True)
        written = {str(self.folder / file.path) for file in files}
        for opened in psutil.Process().open_files() if written else []:
            if opened.path in written and fcntl.fcntl(opened.fd, fcntl.F_GETFL) & os.O_ACCMODE:
                os.lseek(opened.fd, 0, os.SEEK_END)

    def _lay(self, file: File) -> None:
        target = self.folder / file.path
        if not target.resolve().is_relative_to(self._root):
            raise ValueError(f"{file.path} is too far above the notebook's folder")
        (target.parent if file.content else target).mkdir(parents=True, exist_ok=True)
        if file.content:
            # A copy, not a link: a cell that writes to it must not change the cache.
            shutil.copyfile(self._blobs.path(file.content), target)
            target.chmod(0o700 if file.executable else 0o600)

    def _entries(self) -> Iterator[tuple[str, Stamp]]:
        """Every path from the folder, parents first, with a stamp for all but folders."""
        waiting = [(str(self._root), self._ancestors[str(self._root)])]
        while waiting:
            parent, prefix = waiting.pop()
            # Each training loop begins with this, so it does no more for a file than it must.
            for entry in _listing(parent):
                if not entry.is_dir(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    yield prefix + entry.name, (status.st_size, status.st_ctime_ns)
                elif entry.path in self._ancestors:
                    waiting.append((entry.path, self._ancestors[entry.path]))
                else:
                    waiting.append((entry.path, f"{prefix}{entry.name}/"))
                    yield prefix + entry.name, None


def _listing(folder: str) -> list[os.DirEntry[str]]:
    """The cell may have just removed it, or made it unreadable."""
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
