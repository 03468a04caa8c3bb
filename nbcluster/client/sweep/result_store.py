"""What trials hand back. It waits on disk, since memory would hold only so many models."""

import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from nbcluster import settings
from nbcluster.client.connect.connection import Connection
from nbcluster.client.filenames import local_path
from nbcluster.client.run.delivery import FileDelivery, OpenBlob, download_files
from nbcluster.client.run.permit import Permit
from nbcluster.protocol.blobs import BlobStore, Bytes
from nbcluster.protocol.spec import Blob, File, Outcome

_MOST_FILES_NAMED = 3


class Shelf:
    """A temporary folder of pickled values, which lasts as long as any of its trials."""

    def __init__(self) -> None:
        folder = tempfile.mkdtemp(prefix="nbcluster-sweep-", dir=settings.scratch_folder())
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.blobs = BlobStore(Path(folder))

    def open(self, blob: Blob) -> Bytes:
        data = bytearray(blob.size)
        with self.blobs.path(blob).open("rb") as file:
            file.readinto(data)
        return data


class ResultStore:
    """Takes one trial's outcome: its values to the shelf, its files to its own log folder."""

    def __init__(self, connection: Connection, shelf: Shelf, logdir: Path) -> None:
        self._connection, self._shelf = connection, shelf
        self.logdir = logdir
        self.files: list[File] = []

    def take(self, outcome: Outcome, permit: Permit) -> OpenBlob:
        contents = {self.place_of(file): file.content for file in outcome.files if file.content}
        for folder in {place.parent for place in contents}:
            with permit.held():
                folder.mkdir(parents=True, exist_ok=True)
        for error in download_files(self._connection, permit, contents).values():
            raise error
        self.files = outcome.files
        if outcome.values:
            blobs = self._shelf.blobs
            write = partial(blobs.write, str(self.logdir))
            self._connection.download(blobs.missing(outcome.values.blobs), write)
        return self._shelf.open

    def place_of(self, file: File) -> Path:
        parts = (
            "parent" if part == os.pardir else part for part in local_path(file.path).split("/")
        )
        return self.logdir.joinpath("files", *parts)


def _copy_saved(stores: Sequence[ResultStore], files: dict[Path, Blob]) -> dict[Path, OSError]:
    """A `Fetch` from the log folders, since the scheduler may have dropped an early trial's."""
    saved = ((file.content, store.place_of(file)) for store in stores for file in store.files)
    places = {blob: place for blob, place in saved if place.is_file()}
    errors = {}
    for draft, blob in files.items():
        try:
            shutil.copyfile(places[blob], draft)
        except KeyError:
            errors[draft] = OSError("the trial's log folder, where it waited, has been deleted.")
        except OSError as error:
            errors[draft] = error
    return errors


def deliver_files(
    stores: Sequence[ResultStore],
    best: ResultStore | None,
    folder: Path,
    sent: list[File],
    logdir: Path,
    permit: Permit,
) -> Iterator[str]:
    """To the notebook's folder: all that the best trial did, and others' files that have no rival.

    Yields what the user should know.
    """
    versions: defaultdict[str, set[File]] = defaultdict(set)
    for file in (file for store in stores for file in store.files if not file.deleted):
        versions[file.path].add(file)
    # The notebook's own file is a rival too.
    inputs = {file.path for file in sent if file.content}
    lone = (next(iter(files)) for files in versions.values() if len(files) == 1)
    chosen = {file.path: file for file in lone if file.path not in inputs}
    rivalled = sorted(versions.keys() - chosen.keys())
    for file in best.files if best else []:
        # Deletions stay last, and in their order.
        chosen.pop(file.path, None)
        chosen[file.path] = file
    with closing(FileDelivery(folder, sent, logdir)) as delivery:
        delivery.fetch(list(chosen.values()), partial(_copy_saved, stores))
        with permit.held(is_last=True):
            problems = delivery.place()
    yield from problems

    everyones = f"Each trial's own is under {logdir / '*' / 'files'}."
    if won := [path for path in rivalled if path in chosen and len(versions[path]) > 1]:
        yield f"Several trials wrote {_some(won)}; the notebook has the best trial's. {everyones}"
    if lost := [path for path in rivalled if path not in chosen]:
        yield f"Other trials wrote {_some(lost)}, but no best trial did. {everyones}"


def _some(paths: list[str]) -> str:
    more = len(paths) - _MOST_FILES_NAMED
    return ", ".join(paths[:_MOST_FILES_NAMED]) + (f" and {more:,} more" if more > 0 else "")
