"""`run.json`: what a stored run is, and the list of its files.

Those files never change. Each is written before the record that names it, and removed only after
a record that does not. So replacing this one file is what moves a stored run on, all or nothing.
"""

import contextlib
import os
import re
import socket
import time
import uuid
from typing import Annotated

import msgspec
import psutil
from msgspec import Meta, Struct

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import State
from nbcluster.protocol.history import Change, Moment
from nbcluster.protocol.spec import Blob
from nbcluster.store.folder import Folder

STORED_FORMAT = 1
RECORD, BLOBS, WEIGHTS = "run.json", "blobs", "weights"
DIGEST = re.compile("[0-9a-f]{32}")
# Its writer went away before it ended.
INTERRUPTED = "interrupted"
# A live run's record is written at least this often.
HEARTBEAT_SECONDS, STALE_SECONDS = 10, 40

# A record may come from anyone, and must not lead out of its folder.
_FileName = Annotated[str, Meta(pattern=r"^epoch-[^/\\:]+$")]


class Entry(Struct, frozen=True):
    """A checkpoint that the stored run has."""

    # A `Checkpoint`, which names the other blobs.
    index: Blob
    moment: Moment
    changes: int
    # Such as "after epoch 3".
    where: str
    weights: dict[_FileName, Blob]
    # By series, those that have a value for just this moment.
    losses: dict[str, float]


class Writer(Struct, frozen=True):
    """A stored run has one at a time. One that finds another's token in the record gives way."""

    token: str
    host: str
    process: int

    @classmethod
    def new(cls) -> "Writer":
        return cls(uuid.uuid4().hex, socket.gethostname(), os.getpid())

    @property
    def has_died(self) -> bool:
        if self.host != socket.gethostname():
            return False
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            return psutil.Process(self.process).status() == psutil.STATUS_ZOMBIE
        return True


class Record(Struct, kw_only=True):
    format: int = STORED_FORMAT
    # Of the run that began it, and of the one that has written to it last.
    id: str
    run: str
    name: str
    seed: int
    source: str
    state: str = State.QUEUED
    # If it failed by its cell's own exception, that one's class.
    exception: str = ""
    # Completed by the run, and the total of its latest loop with those of the loops before it.
    epoch: int = 0
    epochs: int | None = None
    workers: int = 0
    ranks: int = 0
    # When it began, when its cell was last started, and when this was written.
    began: float
    resumed: float
    updated: float
    parent: str | None = None
    shared_epochs: int = 0
    writer: Writer
    # Of the scheduler's events, the first that the journal lacks.
    cursor: int = 0
    # A `RunSpec`.
    spec: Blob
    script: list[Change] = msgspec.field(default_factory=list)
    journal: list[Blob] = msgspec.field(default_factory=list)
    checkpoints: list[Entry] = msgspec.field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return self.state == INTERRUPTED or self.state in [each for each in State if each.ended]

    @property
    def shown_state(self) -> str:
        is_stale = abs(time.time() - self.updated) > STALE_SECONDS
        is_cut_off = not self.has_ended and (is_stale or self.writer.has_died)
        return INTERRUPTED if is_cut_off else str(self.state)

    @property
    def is_live(self) -> bool:
        return not self.has_ended and self.shown_state != INTERRUPTED

    @property
    def was_cut_short(self) -> bool:
        return self.shown_state in (INTERRUPTED, State.FAILED) and not self.exception


class _Format(Struct):
    format: int


def own_folder(run: str) -> str:
    return f"nbcluster-{run[:12]}"


def blob_name(blob: Blob) -> str:
    if not DIGEST.fullmatch(blob.digest):
        raise OSError(f"{blob.digest[:80]!r} is not a content hash")
    return f"{BLOBS}/{blob.digest}"


def read_record(folder: Folder) -> Record | None:
    try:
        data = folder.read(RECORD)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        if (found := msgspec.json.decode(data, type=_Format).format) > STORED_FORMAT:
            raise ClusterError(
                f"The run in {folder.place} has format {found}, and this nbcluster reads up to "
                f"{STORED_FORMAT}. Run `pip install --upgrade nbcluster`."
            )
        return msgspec.json.decode(data, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ClusterError(
            f"{folder.place}/{RECORD} is damaged ({error}). The files in {WEIGHTS}/ beside it "
            "still open with Keras or PyTorch."
        ) from None


def write_record(folder: Folder, record: Record) -> None:
    record.updated = time.time()
    folder.write(RECORD, [msgspec.json.format(msgspec.json.encode(record))])
