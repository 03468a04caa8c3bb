"""Fetching what a run hands back, and putting its files in the notebook's folder."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from nbcluster.client.connect.connection import Connection
from nbcluster.protocol.blobs import Bytes, Span, blob_of_file, split
from nbcluster.protocol.spec import Blob, File, Parcel

OpenBlob = Callable[[Blob], Bytes]
Download = Callable[[Iterable[Blob], Callable[[list[Span], Bytes], object]], None]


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

    connection.download(parcel.blobs, write)
    return open_blob


def save(download: Download, content: Blob, place: Path) -> None:
    with place.open("wb") as stream:
        download([content], lambda spans, data: stream.write(data))


class FileDelivery:
    """Makes the cell's writes and deletions in the notebook's folder, and loses nothing unasked."""

    def __init__(self, download: Download, folder: Path, sent: list[File], logdir: Path) -> None:
        self._download = download
        self._folder, self._logdir = folder.resolve(), logdir
        self._sent = {file.path: file.content for file in sent}

    def deliver(self, files: list[File]) -> Iterator[str]:
        """Yields a line about each file that did not simply arrive."""
        has_failed = False
        for file in files:
            try:
                if not file.deleted:
                    yield from self._write(file)
                elif not has_failed:
                    self._delete(file)
            except OSError as error:
                has_failed = True
                yield f"{file.path} could not be written: {error}"

    def _write(self, file: File) -> Iterator[str]:
        target = (self._folder / file.path).resolve()
        is_inside = target.is_relative_to(self._folder)
        if file.content is None:
            if is_inside:
                target.mkdir(parents=True, exist_ok=True)
            return
        if not is_inside:
            parts = [part for part in Path(file.path).parts if part not in ("/", "..")]
            target = self._logdir.joinpath("files", *parts)
            yield f"{file.path} is outside the notebook's folder, so it was saved as {target}."
        with _atomically(target) as draft:
            save(self._download, file.content, draft)
            if file.executable:
                draft.chmod(draft.stat().st_mode | 0o100)
            # The cell may have meant to add to a file that it never saw.
            if target.is_file() and blob_of_file(target) not in (
                self._sent.get(file.path),
                file.content,
            ):
                names = (target.with_name(f"{target.name}.{number}.bak") for number in count(1))
                backup = target.replace(next(name for name in names if not name.exists()))
                yield (
                    f"The cell wrote {file.path} without having been sent the notebook's, which "
                    f"is now {backup.name}. `--upload` sends a file."
                )

    def _delete(self, file: File) -> None:
        """Only what is still just as it was sent."""
        target = self._folder / file.path
        if not target.resolve().is_relative_to(self._folder):
            return
        if target.is_file() and blob_of_file(target) == self._sent.get(file.path):
            target.unlink()
        elif target.is_dir() and not target.is_symlink() and not any(target.iterdir()):
            target.rmdir()


@contextmanager
def _atomically(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".nbcluster-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        draft.replace(target)
