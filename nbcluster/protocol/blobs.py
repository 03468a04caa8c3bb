"""A folder of blobs named by content hash, and the pieces in which they travel."""

import contextlib
import math
import mmap
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import xxhash

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.message import Message
from nbcluster.protocol.spec import Blob

BATCH_BYTES = 8 * 2**20
BATCH_SPANS = 1000
# Each map keeps a file open, so small blobs are read instead, as are any beyond the most.
SMALLEST_MAP = 2**20
MOST_MAPS = 512
# A cache gives way before it leaves less than this free, or a tenth of a small disk.
SPARE_BYTES = 2**30

Bytes = bytes | bytearray | memoryview

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Span(Message, frozen=True):
    blob: Blob
    offset: int
    length: int


class Route(Message, frozen=True):
    """The workers to ask for some blobs, in order, before the scheduler."""

    peers: list[str]
    # By their places in the request.
    blobs: list[int]


class Routes(Message, frozen=True):
    # It counts the cluster's requests.
    turn: int
    routes: list[Route]


def blob_of(data: Bytes) -> Blob:
    return Blob(xxhash.xxh3_128_hexdigest(data), memoryview(data).nbytes)


def blob_of_file(path: Path) -> Blob:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(BATCH_BYTES):
            digest.update(chunk)
        return Blob(digest.hexdigest(), file.tell())


def cached_blob_of_file(path: Path, status: os.stat_result) -> Blob:
    """The file is read again only once its `status` has changed."""
    return _blob_of_version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=600_000)
def _blob_of_version(path: Path, *version: int) -> Blob:
    return blob_of_file(path)


def batches(blobs: Iterable[Blob]) -> Iterator[list[Span]]:
    """Cut large blobs and group small ones, so that each message is of a moderate size."""
    batch: list[Span] = []
    filled = 0
    for blob in dict.fromkeys(blobs):
        for offset in range(0, max(blob.size, 1), BATCH_BYTES):
            span = Span(blob, offset, min(BATCH_BYTES, blob.size - offset))
            if filled + span.length > BATCH_BYTES or len(batch) == BATCH_SPANS:
                yield batch
                batch, filled = [], 0
            batch.append(span)
            filled += span.length
    if batch:
        yield batch


def split(spans: list[Span], data: Bytes) -> Iterator[tuple[Span, memoryview]]:
    """Pair each span of a batch with its part of the batch's bytes."""
    rest = memoryview(data)
    for span in spans:
        yield span, rest[: span.length]
        rest = rest[span.length :]


def read_span(path: Path, span: Span) -> bytes:
    with path.open("rb") as file:
        file.seek(span.offset)
        return file.read(span.length)


def shortfall(folder: Path, coming: int = 0) -> int:
    """How many bytes must go from this folder's disk, so that `coming` fit with some to spare."""
    disk = shutil.disk_usage(folder)
    return coming + min(SPARE_BYTES, disk.total // 10) - disk.free


class BlobStore:
    """A blob appears only once it is whole, and never changes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._partial = folder / "partial"
        self._partial.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        # If set, what is added joins it, and pushes any others off a full disk.
        self.in_use: set[Blob] | None = None

    def path(self, blob: Blob) -> Path:
        if not re.fullmatch("[0-9a-f]{32}", blob.digest):
            raise ValueError(f"{blob.digest!r} is not a content hash")
        return self.folder / blob.digest

    def missing(self, blobs: Iterable[Blob]) -> list[Blob]:
        """The blobs that are not here. The others count as just used."""
        absent = []
        for blob in dict.fromkeys(blobs):
            try:
                os.utime(self.path(blob))
            except FileNotFoundError:
                absent.append(blob)
        return absent

    def add(self, data: Bytes) -> Blob:
        if self.missing([blob := blob_of(data)]):
            with self._draft(blob.size) as draft:
                draft.write_bytes(data)
                draft.replace(self.path(blob))
        return self._used(blob)

    def add_file(self, source: Path) -> Blob:
        """The copy is what is hashed, since something may still be writing to the file."""
        with self._draft(source.stat().st_size) as draft:
            shutil.copyfile(source, draft)
            draft.replace(self.path(blob := blob_of_file(draft)))
        return self._used(blob)

    def take_file(self, source: Path) -> Blob:
        """Move in a file that is finished, and on the same disk."""
        source.replace(self.path(blob := blob_of_file(source)))
        return self._used(blob)

    def _used(self, blob: Blob) -> Blob:
        if self.in_use is not None:
            self.in_use.add(blob)
        return blob

    @contextlib.contextmanager
    def _draft(self, size: int) -> Iterator[Path]:
        if self.in_use is not None:
            self.make_room(size, self.in_use)
        draft = self._partial / uuid.uuid4().hex
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def open(self, blob: Blob) -> memoryview:
        """Writes stay private. A large blob is mapped copy-on-write, and so costs no memory."""
        if blob.size == 0:
            return memoryview(bytearray())
        with self.path(blob).open("rb") as file:
            if blob.size < SMALLEST_MAP or len(_maps) >= MOST_MAPS:
                file.readinto(data := bytearray(blob.size))
                return memoryview(data)
            _maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            return memoryview(mapped)

    def read(self, spans: list[Span]) -> bytes:
        return b"".join(read_span(self.path(span.blob), span) for span in spans)

    def read_arriving(self, spans: list[Span], senders: Mapping[Blob, str]) -> bytes:
        """Those that have a sender may still be its drafts, which nothing has checked yet."""

        def read(span: Span) -> bytes:
            if sender := senders.get(span.blob):
                with contextlib.suppress(FileNotFoundError):
                    return read_span(self._draft_of(sender, span.blob), span)
            return read_span(self.path(span.blob), span)

        return b"".join(map(read, spans))

    def _draft_of(self, sender: str, blob: Blob) -> Path:
        return self._partial / f"{self.path(blob).name}-{xxhash.xxh3_64_hexdigest(sender.encode())}"

    def write(self, sender: str, spans: list[Span], data: Bytes) -> None:
        """Take the next batch. Each sender has its own drafts, since two may send one blob."""
        for span, part in split(spans, data):
            target, draft = self.path(span.blob), self._draft_of(sender, span.blob)
            with draft.open("ab" if span.offset else "wb") as file:
                file.write(part)
            if span.offset + span.length == span.blob.size:
                if blob_of_file(draft) != span.blob:
                    draft.unlink()
                    raise ClusterError(
                        "An input changed while it was being sent. Run the cell again once "
                        "nothing else is writing to it."
                    )
                draft.replace(target)

    def discard(self, blobs: Iterable[Blob]) -> None:
        for blob in blobs:
            self.path(blob).unlink(missing_ok=True)

    def demote(self, blob: Blob) -> None:
        """Make it the first to go when room is needed."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.path(blob), (0, 0))

    def drop_drafts(self, sender: str) -> None:
        for draft in self._partial.glob(f"*-{xxhash.xxh3_64_hexdigest(sender.encode())}"):
            draft.unlink(missing_ok=True)

    def trim(self, limit: int, keep: Collection[Blob]) -> list[str]:
        """Delete the least recently used blobs, other than `keep`, down to `limit` bytes.

        Returns their digests.
        """
        entries = self._entries()
        return self._evict(entries, sum(size for _, size, _ in entries) - limit, keep)

    def make_room(
        self, coming: int, keep: Collection[Blob], unused_since: float = math.inf
    ) -> list[str]:
        """The same, until the disk can take `coming` bytes."""
        if (excess := shortfall(self.folder, coming)) <= 0:
            return []
        return self._evict([e for e in self._entries() if e[0] < unused_since * 1e9], excess, keep)

    def _entries(self) -> list[tuple[int, int, str]]:
        entries = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if entry.is_file():
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        return entries

    def _evict(
        self, entries: list[tuple[int, int, str]], excess: int, keep: Collection[Blob]
    ) -> list[str]:
        kept, evicted = {blob.digest for blob in keep}, []
        for _, size, name in sorted(entries):
            if excess > 0 and name not in kept:
                (self.folder / name).unlink(missing_ok=True)
                evicted.append(name)
                excess -= size
        return evicted
