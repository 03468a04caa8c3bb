"""Large buffers that the notebook has sent or received, and so need not fetch again.

A cell that loads a pretrained model gives back the same weights each time that it runs.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from nbcluster.protocol.blobs import Bytes, blob_of
from nbcluster.protocol.spec import Blob
from nbcluster.shipping import remote_values

# By owner: its size, and how to read it.
_held: WeakKeyDictionary[Any, tuple[int, Callable[[Any], Any]]] = WeakKeyDictionary()


def note(owner: object, size: int, read: Callable[[Any], Any]) -> None:
    if remote_values.store is None:
        _held[owner] = size, read


def find(blobs: Iterable[Blob]) -> Iterator[tuple[Blob, Bytes]]:
    """By their contents as they are now, since anything may have written to them."""
    wanted = set(blobs)
    sizes = {blob.size for blob in wanted}
    for owner, (size, read) in list(_held.items()):
        if size in sizes and (blob := blob_of(data := memoryview(read(owner)))) in wanted:
            wanted.remove(blob)
            yield blob, data
