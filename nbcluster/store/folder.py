"""A folder on a disk, or at a URL that fsspec knows. Every failure is an OSError."""

import contextlib
import errno
import os
import posixpath
import re
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nbcluster.protocol.blobs import Bytes, shortfall

DRAFT = re.compile(r"\.draft-[0-9a-f]{32}")


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(re.match(r"[a-zA-Z][\w+]+://", place))


def folder_at(place: str | Path) -> "Folder":
    return RemoteFolder(str(place)) if is_url(place) else LocalFolder(Path(place))


def draft_name(beside: str = "") -> str:
    return posixpath.join(posixpath.dirname(beside), f".draft-{uuid.uuid4().hex}")


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.place = path, str(path)

    def at(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def names(self) -> list[str]:
        try:
            return [entry.name for entry in os.scandir(self.path)]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def read(self, name: str, offset: int = 0, length: int = -1) -> bytes:
        with (self.path / name).open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        """On return it would outlast a power cut. Until then, the name means what it did."""
        target, draft = self.path / name, self.path / draft_name(name)
        _make_folder(target.parent)
        try:
            with draft.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)

    def link(self, name: str, source: "Folder", original: str) -> bool:
        """Whether it could share the other's file, in place of a copy."""
        try:
            _make_folder((target := self.path / name).parent)
            target.hardlink_to(Path(source.place, original))
        except OSError:
            return False
        _sync(target.parent)
        return True

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def check_room(self, coming: int) -> None:
        """Some must be left for the run's own results, and for the notebook."""
        _make_folder(self.path)
        if shortfall(self.path, coming) > 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _make_folder(path: Path) -> None:
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir(exist_ok=True)
        _sync(path.parent)


def _sync(folder: Path) -> None:
    # Windows and some network disks have no such call for a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Each of fsspec's back ends raises its own library's errors."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error) or repr(error)) from error


class RemoteFolder:
    def __init__(self, url: str) -> None:
        # Here, since few runs need it.
        import fsspec

        self.place = url.rstrip("/")
        with _as_os_error():
            self._disk: Any
            self._disk, self._root = fsspec.url_to_fs(self.place, use_listings_cache=False)

    def at(self, name: str) -> "RemoteFolder":
        return RemoteFolder(f"{self.place}/{name}")

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), _as_os_error():
            paths = self._disk.ls(self._root, detail=False)
            return [posixpath.basename(path.rstrip("/")) for path in paths]
        return []

    def read(self, name: str, offset: int = 0, length: int = -1) -> bytes:
        end = None if length < 0 else offset + length
        with _as_os_error():
            return bytes(self._disk.cat_file(f"{self._root}/{name}", start=offset, end=end))

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        target, draft = f"{self._root}/{name}", f"{self._root}/{draft_name(name)}"
        try:
            with _as_os_error():
                self._disk.makedirs(posixpath.dirname(target), exist_ok=True)
                with self._disk.open(draft, "wb") as file:
                    for piece in pieces:
                        file.write(piece)
                self._disk.mv(draft, target)
        except OSError:
            with contextlib.suppress(Exception):
                self._disk.rm_file(draft)
            raise

    def link(self, name: str, source: "Folder", original: str) -> bool:
        return False

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_error():
            self._disk.rm_file(f"{self._root}/{name}")

    def check_room(self, coming: int) -> None:
        """It cannot tell."""


Folder = LocalFolder | RemoteFolder
