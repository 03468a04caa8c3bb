"""Fetching what a run hands back, and putting its files in the notebook's folder."""

import errno
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path

from nbcluster import settings
from nbcluster.client.connect.connection import Connection
from nbcluster.client.filenames import local_path
from nbcluster.client.run.permit import Permit
from nbcluster.protocol.blobs import Bytes, Span, blob_of_file, split
from nbcluster.protocol.spec import Blob, File, Parcel
from nbcluster.shipping import held
from nbcluster.shipping.paths import DRAFTS, on_worker

OpenBlob = Callable[[Blob], Bytes]
# Writes each blob to its path, and returns the errors of those that it could not.
Fetch = Callable[[dict[Path, Blob]], dict[Path, OSError]]


def fetch_values(connection: Connection, parcel: Parcel) -> OpenBlob:
    """Arrays are built straight on the fetched bytes, with no further copy."""
    fetched = {blob: bytearray(blob.size) for blob in parcel.blobs}
    opened: set[Blob] = set()

    def write(spans: list[Span], data: Bytes) -> None:
        for span, part in split(spans, data):
            fetched[span.blob][span.offset : span.offset + span.length] = part

    def open_blob(blob: Blob) -> Bytes:
        # Two arrays that happen to be equal must not share memory.
        is_repeat = blob in opened
        opened.add(blob)
        return bytearray(fetched[blob]) if is_repeat else fetched[blob]

    missing = dict.fromkeys(parcel.blobs)
    for blob, data in held.find(parcel.buffers):
        fetched[blob][:] = data
        del missing[blob]
    connection.download(missing, write)
    return open_blob


def download_files(
    connection: Connection, permit: Permit, files: dict[Path, Blob]
) -> dict[Path, OSError]:
    """A `Fetch` from the scheduler, in which small files share a request."""
    places: defaultdict[Blob, list[Path]] = defaultdict(list)
    for place, blob in files.items():
        places[blob].append(place)
    errors: dict[Path, OSError] = {}

    def write(spans: list[Span], data: Bytes) -> None:
        with permit.held():
            for span, part in split(spans, data):
                for place in (place for place in places[span.blob] if place not in errors):
                    try:
                        with place.open("ab" if span.offset else "wb") as stream:
                            stream.write(part)
                    except OSError as error:
                        errors[place] = error
                        # On a full disk, smaller files may still fit.
                        with suppress(OSError):
                            place.unlink()

    connection.download(places, write)
    return errors


class FileDelivery:
    """Makes the cell's writes and deletions in the notebook's folder, and loses nothing unasked.

    `fetch` is the slow part, and writes only drafts. `place` then renames them.
    """

    def __init__(self, folder: Path, sent: list[File], logdir: Path) -> None:
        self._folder, self._logdir = folder.resolve(), logdir
        self._sent = {local_path(file.path): file.content for file in sent}
        self._files: list[File] = []
        self._drafts: dict[File, Path] = {}
        self._errors: dict[Path, OSError] = {}
        self._cleanup = ExitStack()

    def fetch(self, files: list[File], fetch: Fetch) -> None:
        self._files = files
        if contents := {file: file.content for file in files if file.content}:
            drafts_in = partial(tempfile.TemporaryDirectory, None, DRAFTS)
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                drafts = drafts_in(self._folder)
            except OSError:
                # The folders inside it may still be writable.
                drafts = drafts_in(settings.scratch_folder())
            folder = Path(self._cleanup.enter_context(drafts))
            self._drafts = {file: folder / str(n) for n, file in enumerate(contents)}
            self._errors = fetch({self._drafts[file]: blob for file, blob in contents.items()})

    def place(self) -> list[str]:
        """Returns a line about each file that did not simply arrive."""
        lines: list[str] = []
        has_failed = False
        for file in self._files:
            try:
                if not file.deleted:
                    lines += self._write(file)
                elif not has_failed:
                    self._delete(file)
            except OSError as error:
                has_failed = True
                lines.append(f"{file.path} could not be written: {error}")
        self.close()
        return lines

    def close(self) -> None:
        self._files, self._drafts = [], {}
        self._cleanup.close()

    def _write(self, file: File) -> Iterator[str]:
        path = local_path(file.path)
        target = (self._folder / path).resolve()
        is_inside = target.is_relative_to(self._folder)
        if file.content is None:
            if is_inside:
                target.mkdir(parents=True, exist_ok=True)
            return
        if error := self._errors.get(draft := self._drafts[file]):
            raise error
        if path not in (file.path, on_worker(file.path)):
            yield f"Windows does not allow the name {file.path}, so it was saved as {path}."
        if not is_inside:
            parts = [part for part in path.split("/") if part not in ("", "..")]
            target = self._logdir.joinpath("files", *parts)
            yield f"{file.path} is outside the notebook's folder, so it was saved as {target}."
        target.parent.mkdir(parents=True, exist_ok=True)
        if file.executable:
            draft.chmod(draft.stat().st_mode | 0o100)
        # The cell may have meant to add to a file that it never saw.
        if target.is_file() and not _holds(target, self._sent.get(path), file.content):
            names = (target.with_name(f"{target.name}.{number}.bak") for number in count(1))
            backup = target.replace(next(name for name in names if not name.exists()))
            if path in self._sent:
                yield (
                    f"The cell wrote {file.path}, and the notebook's has changed since it was "
                    f"sent. That one is now {backup.name}."
                )
            else:
                yield (
                    f"The cell wrote {file.path} without having been sent the notebook's, which "
                    f"is now {backup.name}. `--upload` sends a file."
                )
        _move(draft, target)

    def _delete(self, file: File) -> None:
        """Only what is still just as it was sent."""
        target = self._folder / (path := local_path(file.path))
        if not target.resolve().is_relative_to(self._folder):
            return
        if target.is_file() and _holds(target, self._sent.get(path)):
            target.unlink()
        elif target.is_dir() and not target.is_symlink() and not any(target.iterdir()):
            target.rmdir()


def _holds(path: Path, *contents: Blob | None) -> bool:
    sizes = {blob.size for blob in contents if blob}
    return path.stat().st_size in sizes and blob_of_file(path) in contents


def _move(draft: Path, target: Path) -> None:
    """The target is never seen half written, even on another disk."""
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with tempfile.TemporaryDirectory(prefix=DRAFTS, dir=target.parent) as folder:
            Path(shutil.copy(draft, folder)).replace(target)
