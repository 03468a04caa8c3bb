"""A stored run, opened. Nothing here unpickles, so it runs no code from the folder."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from nbcluster.protocol.blobs import BlobStore, Span, batches, blob_of
from nbcluster.protocol.checkpoint import USABLE_FORMATS, Checkpoint
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.message import decode
from nbcluster.protocol.spec import Blob, RunSpec
from nbcluster.store import journal
from nbcluster.store.folder import Folder
from nbcluster.store.record import Entry, Record, blob_name, read_record

T = TypeVar("T")


class DamageError(ClusterError):
    """A file that the record names is gone, or is not as it was written."""


class UnreadableError(ClusterError, OSError):
    """For now. Unlike damage, it is no reason to give a checkpoint up."""


class Stored:
    def __init__(self, folder: Folder, record: Record) -> None:
        self.folder, self.record = folder, record

    @classmethod
    def open(cls, folder: Folder) -> "Stored | None":
        try:
            record = read_record(folder)
        except OSError as error:
            raise ClusterError(f"{folder.place} cannot be read: {error}") from None
        return cls(folder, record) if record else None

    def steadily(self, read: Callable[[], T]) -> T:
        """A live run's writer removes files, but only once a newer record does without them."""
        while True:
            try:
                return read()
            except DamageError:
                if not self.refresh():
                    raise

    def refresh(self) -> bool:
        """Returns whether the run has moved on."""
        before, now = self.record, Stored.open(self.folder)
        self.record = now.record if now else before
        return self.record != before

    def spec(self) -> RunSpec:
        return self._decoded(self.record.spec, RunSpec)

    def lines(self) -> list[journal.Line]:
        try:
            return self.steadily(lambda: journal.lines_in(map(self._blob, self.record.journal)))
        except msgspec.DecodeError as error:
            raise self._damage("the journal", error) from None

    def checkpoint(self, entry: Entry) -> Checkpoint:
        checkpoint = self._decoded(entry.index, Checkpoint)
        if checkpoint.format > max(USABLE_FORMATS):
            raise ClusterError(f"The checkpoint has format {checkpoint.format}. Upgrade nbcluster.")
        return checkpoint

    def read(self, spans: list[Span]) -> bytes:
        return b"".join(self._read(span) for span in spans)

    @contextmanager
    def copy_of(self, blobs: list[Blob], scratch: str | None) -> Iterator[BlobStore]:
        """Checked against their hashes, and out of reach of the run's writer."""
        with tempfile.TemporaryDirectory(
            prefix="nbcluster-", dir=scratch, ignore_cleanup_errors=True
        ) as folder:
            copies = BlobStore(Path(folder))
            for spans in batches(blobs):
                data = self.read(spans)
                try:
                    copies.write("stored", spans, data)
                except ClusterError:
                    raise self._damage("a checkpoint", "its contents have changed") from None
            yield copies

    def _read(self, span: Span) -> bytes:
        try:
            data = self.folder.read(blob_name(span.blob), span.offset, span.length)
        except FileNotFoundError:
            raise self._damage(span.blob.digest, "it is gone") from None
        except OSError as error:
            raise UnreadableError(f"{self.folder.place} cannot be read: {error}") from None
        if len(data) != span.length:
            raise self._damage(span.blob.digest, "it is cut short")
        return data

    def _blob(self, blob: Blob) -> bytes:
        if blob_of(data := self.read([s for spans in batches([blob]) for s in spans])) != blob:
            raise self._damage(blob.digest, "its contents have changed")
        return data

    def _decoded(self, blob: Blob, kind: type[T]) -> T:
        try:
            found: T = decode(self._blob(blob), kind)
        except msgspec.DecodeError as error:
            raise self._damage(blob.digest, error) from None
        return found

    def _damage(self, what: str, why: object) -> DamageError:
        return DamageError(f"In the stored run {self.folder.place}, {what} is unreadable: {why}.")
