"""Checkpoints by piece. Each rank writes its own, and reads whichever overlap its own."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import Blob, File, Parcel
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import jax_shards
from nbcluster.shipping.kinds.jax_shards import Box, Piece, is_split
from nbcluster.shipping.packing import stored_buffer
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.jax import pieces
from nbcluster.trainer.backends.jax.checkpoint_state import JaxState
from nbcluster.trainer.checkpoint.shards import ShardWriter
from nbcluster.trainer.core.gang import Gang

_PURPOSE, _NO_MORE = "checkpoint", -1


class Writer(ShardWriter):
    def __init__(
        self, cell: Cell, gang: Gang, state: JaxState, gathering: pieces.Gathering
    ) -> None:
        self._cell, self._gang, self._state, self._gathering = cell, gang, state, gathering
        self._split, self._has_met = pieces.SplitArrays(), False
        self._failure: Exception | None = None
        # On rank 0: all ranks' pieces, by the array's id, and each split model's weights.
        self._pieces: dict[int, list[Piece]] = defaultdict(list)
        self._exports: dict[int, File] = {}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            with jax_shards.reduced_by(self._reduce), self._gathering.by(None):
                yield
        finally:
            if not self._has_met:
                # This rank has failed, and the others are waiting.
                self._gang.gather_objects(None, _PURPOSE)

    def write(self, store: BlobStore, models: list[Any]) -> list[File]:
        if self._failure:
            raise self._failure
        # Also those that the loop has left as they were, for the whole model's sake.
        for array in pieces.Contents(
            self._state.trained(), self._cell.checkpoints.namespace
        ).arrays:
            self._split.add(array)
        own = [
            File(_file_name(number, box), store.add(data.data))
            for number, array in enumerate(self._split.arrays)
            for box, data in pieces.own_pieces(array).items()
            if data is not None
        ]
        self._has_met = True
        reports = self._gang.gather_objects((self._split.signature, own), _PURPOSE)
        if None in reports:
            raise ClusterError("Another rank could not write its shards.")
        if len({signature for signature, _ in reports}) > 1:
            raise ClusterError(
                "The ranks do not hold the same split arrays. Assign such an array on every rank."
            )
        for file in (file for _, files in reports for file in files):
            number, box = _place_of(file)
            self._pieces[id(self._split.arrays[number])].append((box, stored_buffer(file.content)))
        if self._cell.spec.storage and self._split.arrays:
            self._export_together(store, models)
        return own

    def whole(self, value: object) -> contextlib.AbstractContextManager[None]:
        size = pieces.Contents(value, self._cell.checkpoints.namespace).size
        if size > self._cell.spec.limits.model_bytes:
            raise ClusterError("The model does not fit the notebook.")
        return jax_shards.reduced_by(partial(pieces.as_whole, self._pieces))

    def export(self, model: object, store: BlobStore) -> File | None:
        return self._exports.get(id(model))

    def elsewhere(self, model: Parcel | None, store: BlobStore) -> list[Blob]:
        return store.missing(model.blobs) if model and self._pieces else []

    def _reduce(self, value: Any) -> Reduction | None:
        if isinstance(value, Mesh):
            return jax_shards.mesh_here, jax_shards.outline(value)
        if not isinstance(value, jax.Array):
            return None
        try:
            value.block_until_ready()
        except Exception as error:
            # Its step has failed. A snapshot would merely leave out what cannot be pickled.
            self._failure = error
            raise
        layout = _layout_of(value)
        if not layout and not is_split(value):
            return None
        source = self._split.add(value) if is_split(value) else jax_shards.only_piece(value)
        return jax_shards.from_pieces, (*jax_shards.traits(value), source, *layout)

    def _export_together(self, store: BlobStore, models: list[Any]) -> None:
        """Rank 0 writes the file, and asks the others for one variable at a time."""
        gang, split = self._gang, self._split
        if gang.rank:
            while (number := int(gang.broadcast([0])[0])) != _NO_MORE:
                for _ in pieces.all_pieces(gang, split.arrays[number]):
                    pass
            return

        def ask(array: Any) -> np.ndarray:
            gang.broadcast([split.numbers[id(array)]])
            return pieces.whole(gang, array)

        try:
            for model in (m for m in models if any(is_split(v.value) for v in m.variables)):
                # The usual way is then tried, and says that it has failed.
                with self._gathering.by(ask), contextlib.suppress(Exception):
                    if path := self._state.export(model, store.folder / "weights"):
                        self._exports[id(model)] = File(
                            "".join(path.suffixes), store.take_file(path)
                        )
        finally:
            gang.broadcast([_NO_MORE])


def _layout_of(array: Any) -> tuple[Any, ...]:
    """Nothing for an array that is one rank's own, or that `pmap` has made."""
    sharding = array.sharding
    is_own = array.is_fully_addressable and jax.process_count() > 1
    if is_own or not isinstance(sharding, NamedSharding):
        return ()
    has_names = all(isinstance(name, str) for name in sharding.mesh.axis_names)
    return (sharding.mesh, tuple(sharding.spec)) if has_names else ()


def _file_name(number: int, box: Box) -> str:
    return ".".join([f"jax-{number}", *(f"{start}-{end}" for start, end in box)])


def _place_of(file: File) -> tuple[int, Box]:
    (_, number), *spans = (part.split("-") for part in file.path.split("."))
    return int(number), tuple((int(start), int(end)) for start, end in spans)


def loading(files: list[File], blobs: BlobStore) -> contextlib.AbstractContextManager[None]:
    found = defaultdict(list)
    for file in files:
        number, box = _place_of(file)
        assert file.content
        found[number].append((box, file.content))

    def pieces_of(number: int) -> list[Piece]:
        return [(box, blobs.open(blob)) for box, blob in found[number]]

    return jax_shards.loaded_by(pieces_of)
