"""Changing a stored run's files. Only those that its record has named are ever removed."""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import count, groupby

import xxhash
from msgspec.structs import replace

from nbcluster.protocol.blobs import BATCH_BYTES, Span, batches, blob_of, split
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.message import encode
from nbcluster.protocol.spec import Blob, RunSpec
from nbcluster.store import pruning
from nbcluster.store.folder import DRAFT, Folder
from nbcluster.store.journal import Pages
from nbcluster.store.reading import DamageError, Stored
from nbcluster.store.record import (
    BLOBS,
    DIGEST,
    RECORD,
    WEIGHTS,
    Entry,
    Record,
    blob_name,
    write_record,
)

Read = Callable[[list[Span]], bytes]


class RunFiles:
    """Nothing that is added counts until `commit`. After an OSError, any call may be repeated."""

    def __init__(self, folder: Folder, record: Record) -> None:
        self.folder, self.record, self.pages = folder, record, Pages()
        self._has_open_page = False
        self._blobs: dict[Blob, set[Blob]] = {}
        stored, entries, record.checkpoints = Stored(folder, record), record.checkpoints, []
        for entry in entries:
            with contextlib.suppress(DamageError):
                self._note(entry, stored.checkpoint(entry))
        # All that we have written, by name. It may be more than the record names.
        self._written = self._named()

    def add(self, data: bytes) -> Blob:
        self._write(blob_name(blob := blob_of(data)), blob, [data])
        return blob

    def add_spec(self, spec: RunSpec) -> None:
        self.record.spec = self.add(encode(spec))

    def add_checkpoint(
        self, checkpoint: Checkpoint, read: Read, losses: dict[str, float], keep_bytes: int
    ) -> None:
        # Weights have a file of their own, which the user may take away.
        inner, moment = replace(checkpoint, weights=[]), checkpoint.counts.moment
        present = set(self.folder.at(BLOBS).names())
        new = [
            blob
            for blob in dict.fromkeys(inner.blobs)
            if blob.digest not in present or blob_name(blob) not in self._written
        ]
        exported = {file.path: file.content for file in checkpoint.weights if file.content}
        self.folder.check_room(sum(blob.size for blob in (*new, *exported.values())))
        for blob, pieces in _pieces(new, read):
            self._write(blob_name(blob), blob, pieces)
        stem = f"epoch-{moment.epochs:04}" + (f"-step-{moment.steps}" if moment.steps else "")
        weights = {self._add_weights(stem, end, b, read): b for end, b in exported.items()}
        where, changes = str(checkpoint.position), checkpoint.counts.changes
        self._note(Entry(self.add(encode(inner)), moment, changes, where, weights, losses), inner)
        self.record.checkpoints = pruning.to_keep(self.record.checkpoints, self._all_of, keep_bytes)

    def share_checkpoint(self, source: Stored, entry: Entry) -> None:
        """One of another stored run's, which may later be pruned there."""
        checkpoint = source.checkpoint(entry)
        for blob in dict.fromkeys([entry.index, *checkpoint.blobs]):
            if self.folder.link(name := blob_name(blob), source.folder, name):
                self._written[name] = blob
            else:
                self._write(name, blob, map(source.read, batches([blob])))
        self._note(replace(entry, weights={}), checkpoint)

    def commit(self) -> None:
        record = self.record
        if self.pages.has_news:
            pages = [self.add(page) for page in self.pages.encoded()]
            record.journal = record.journal[: len(record.journal) - self._has_open_page] + pages
            self._has_open_page = self.pages.note_written()
        write_record(self.folder, record)
        self.remove_unnamed()

    def remove_unnamed(self) -> None:
        """Only while the record on the disk names nothing that the one here does not."""
        for name in self._written.keys() - self._named().keys():
            blob = self._written.pop(name)
            with contextlib.suppress(OSError):
                # The user may have saved weights of their own under that name.
                if name.startswith(BLOBS) or self._digest(name) == blob.digest:
                    self.folder.remove(name)
        self._blobs = {entry.index: self._blobs[entry.index] for entry in self.record.checkpoints}

    @contextlib.contextmanager
    def or_nothing(self) -> Iterator[None]:
        """If it fails, what it has written goes, so that a full disk gets its room back."""
        before = set(self._written)
        try:
            yield
        except BaseException:
            for name in self._written.keys() - before - self._named().keys():
                del self._written[name]
                with contextlib.suppress(OSError):
                    self.folder.remove(name)
            raise

    def remove_all(self) -> None:
        for name in (RECORD, *self._written):
            with contextlib.suppress(OSError):
                self.folder.remove(name)

    def has(self, checkpoint: Checkpoint) -> bool:
        place = checkpoint.counts.moment, checkpoint.counts.changes
        return any((entry.moment, entry.changes) == place for entry in self.record.checkpoints)

    def remove_leftovers(self) -> None:
        """Of a writer that was cut off. A blob is ours if its name is the hash of its contents."""
        for inner in (BLOBS, WEIGHTS, ""):
            for name in self.folder.at(inner).names():
                path = posixpath.join(inner, name)
                is_stray = inner == BLOBS and DIGEST.fullmatch(name) and path not in self._written
                with contextlib.suppress(OSError):
                    if DRAFT.fullmatch(name) or (is_stray and self._digest(path) == name):
                        self.folder.remove(path)

    def _add_weights(self, stem: str, ending: str, blob: Blob, read: Read) -> str:
        taken = set(self.folder.at(WEIGHTS).names())
        ending = re.sub(r"[^\w.-]", "_", ending)
        for number in count(1):
            name = f"{stem}{f'-{number}' if number > 1 else ''}{ending}"
            path = f"{WEIGHTS}/{name}"
            if name not in taken:
                self._write(path, blob, map(read, batches([blob])))
            elif self._written.get(path) != blob:
                continue
            break
        return name

    def _write(self, name: str, blob: Blob, pieces: Iterable[bytes | memoryview]) -> None:
        self.folder.write(name, pieces)
        self._written[name] = blob

    def _note(self, entry: Entry, checkpoint: Checkpoint) -> None:
        self._blobs[entry.index] = {entry.index, *checkpoint.blobs}
        self.record.checkpoints = [*self.record.checkpoints, entry]

    def _all_of(self, entry: Entry) -> set[Blob]:
        return self._blobs[entry.index].union(entry.weights.values())

    def _named(self) -> dict[str, Blob]:
        entries = self.record.checkpoints
        blobs = {self.record.spec, *self.record.journal}.union(
            *(self._blobs[entry.index] for entry in entries)
        )
        weights = {f"{WEIGHTS}/{n}": blob for entry in entries for n, blob in entry.weights.items()}
        return {blob_name(blob): blob for blob in blobs} | weights

    def _digest(self, name: str) -> str:
        digest = xxhash.xxh3_128()
        for offset in count(0, BATCH_BYTES):
            digest.update(piece := self.folder.read(name, offset, BATCH_BYTES))
            if len(piece) < BATCH_BYTES:
                break
        return digest.hexdigest()


def _pieces(blobs: list[Blob], read: Read) -> Iterator[tuple[Blob, Iterator[memoryview]]]:
    """Small blobs share a request, and a large one is never whole in memory."""
    parts = (pair for spans in batches(blobs) for pair in split(spans, read(spans)))
    for blob, group in groupby(parts, key=lambda pair: pair[0].blob):
        yield blob, (part for _, part in group)
