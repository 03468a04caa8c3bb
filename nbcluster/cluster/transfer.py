"""Moving blobs to and from the scheduler. A kernel need reach no one else."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from nbcluster.protocol.blobs import Bytes, Span, batches
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.orders import Saved
from nbcluster.protocol.spec import Blob

Read = Callable[[list[Span]], bytes]


class OnProgress(Protocol):
    def __call__(self, sent: int, total: int, /, what: str = "Sending") -> None: ...


def unshown(sent: int, total: int, /, what: str = "") -> None:
    pass


async def upload(
    scheduler: Any,
    sender: str,
    blobs: list[Blob],
    read: Read,
    on_progress: OnProgress = unshown,
) -> None:
    """Send those of `blobs` that the scheduler lacks."""
    answer = await scheduler.nbcluster_missing(sender=sender, blobs=encode(blobs))
    await _send(scheduler, sender, decode(answer, list[Blob]), read, on_progress)


async def upload_share(scheduler: Any, sender: str, attempt: int, saved: Saved, read: Read) -> None:
    """Send what the scheduler lacks of a snapshot, unless another rank is sending it."""
    blobs = encode(saved.blobs)
    answer = await scheduler.nbcluster_undertake(
        run=saved.run, attempt=attempt, number=saved.number, blobs=blobs
    )
    await _send(scheduler, sender, decode(answer, list[Blob]), read, unshown)


async def _send(
    scheduler: Any, sender: str, missing: list[Blob], read: Read, on_progress: OnProgress
) -> None:
    sent, total = 0, sum(blob.size for blob in missing)
    for spans in batches(missing):
        data = await asyncio.to_thread(read, spans)
        await scheduler.nbcluster_write(sender=sender, spans=encode(spans), data=data)
        sent += len(data)
        on_progress(sent, total)


async def download(
    scheduler: Any, blobs: Iterable[Blob], write: Callable[[list[Span], Bytes], object]
) -> None:
    for spans in batches(blobs):
        data = await scheduler.nbcluster_read(spans=encode(spans))
        await asyncio.to_thread(write, spans, data)
