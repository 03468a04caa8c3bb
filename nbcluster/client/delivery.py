"""Fetching what a run hands back, and putting its files in the notebook's folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nbcluster.client.connection import Connection
from nbcluster.protocol.blobs import Bytes, Span, split
from nbcluster.protocol.spec import Blob, File, Parcel


class FetchedValues:
    """A parcel's bytes. Arrays are built straight on them, with no further copy."""

    def __init__(self, connection: Connection, parcel: Parcel) -> None:
        self.parcel = parcel
        self._data = {blob: bytearray(blob.size) for blob in parcel.blobs}
        self._opened: set[Blob] = set()
        connection.download(parcel.blobs, self._write)

    def _write(self, spans: list[Span], data: Bytes) -> None:
        for span, part in split(spans, data):
            self._data[span.blob][span.offset : span.offset + span.length] = part

    def open(self, blob: Blob) -> Bytes:
        # Two arrays that happen to be equal must not share memory.
        is_repeat = blob in self._opened
        self._opened.add(blob)
        return bytearray(self._data[blob]) if is_repeat else self._data[blob]


def deliver_files(connection: Connection, files: list[File], folder: Path) -> list[str]:
    """Write each file whole or not at all. Returns a line about each that was not written."""
    problems = []
    for file in files:
        target = folder / file.path
        if not target.resolve().is_relative_to(folder.resolve()):
            problems.append(f"{file.path} was not written: it is outside the notebook's folder.")
            continue
        try:
            if file.content is None:
                target.mkdir(parents=True, exist_ok=True)
            else:
                _deliver(connection, file.content, target.resolve(), file.executable)
        except OSError as error:
            problems.append(f"{file.path} could not be written: {error}")
    return problems


def _deliver(connection: Connection, content: Blob, target: Path, executable: bool) -> None:
    with _atomically(target) as draft:
        with draft.open("wb") as file:
            connection.download([content], lambda spans, data: file.write(data))
        if executable:
            draft.chmod(draft.stat().st_mode | 0o100)


@contextmanager
def _atomically(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".nbcluster-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        draft.replace(target)
