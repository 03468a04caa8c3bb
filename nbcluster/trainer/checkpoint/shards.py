"""A back end's part in state that is split between the ranks. As it stands, there is none."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.spec import Blob, File, Parcel
from nbcluster.shipping.remote_values import Staying


class ShardWriter:
    """Of one checkpoint. It notes the sharded values that are pickled until `write`."""

    def write(self, store: BlobStore, models: list[object]) -> list[File]:
        """This rank's files. It is a collective."""
        return []

    def whole(self, value: object) -> contextlib.AbstractContextManager[None]:
        """On rank 0, after `write`: within it, the value is pickled whole, or not at all."""
        return contextlib.nullcontext()

    def export(self, model: object, store: BlobStore) -> File | None:
        """On rank 0, after `write`: what opens a sharded model's weights, named by its suffix."""
        return None

    def elsewhere(self, model: Parcel | None, store: BlobStore) -> list[Blob]:
        """Those of a whole model's blobs that other ranks have."""
        return []


class Shards:
    """All ranks enter each of these together."""

    def settle(self) -> None:
        """Have each model hold its shards, and not what it has gathered from the others."""

    @contextlib.contextmanager
    def saving(self) -> Iterator[ShardWriter]:
        yield ShardWriter()

    @contextlib.contextmanager
    def loading(self, files: list[File], ranks: int) -> Iterator[None]:
        """Within it, a snapshot's sharded values can be unpickled from the files of all `ranks`."""
        yield

    def returning(
        self, inputs: Mapping[str, Any], namespace: Mapping[str, Any]
    ) -> contextlib.AbstractContextManager[dict[str, Staying]]:
        """Within it, rank 0 pickles the cell's sharded results whole, but for those named."""
        return contextlib.nullcontext({})
