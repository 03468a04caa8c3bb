"""Checkpoints by shard. Each rank writes its own, and reads whichever overlap its own."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbcluster.protocol.blobs import BlobStore
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import Blob, File, Parcel
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import torch_shards
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.torch.sharding import pieces, unreduced
from nbcluster.trainer.backends.torch.sharding.meshes import Meshes, Outline, outline_of
from nbcluster.trainer.checkpoint.shards import ShardWriter

# From a stored run's folder of weights.
_STORED_BLOBS = "../blobs"
_ANOTHER_FAILED = "Another rank could not write its shards."


class Writer(ShardWriter):
    def __init__(self, cell: Cell) -> None:
        self._cell, self._namespace = cell, cell.checkpoints.namespace
        self._model_bytes = cell.spec.limits.model_bytes
        self._tensors = pieces.Tensors()
        self._has_met = False
        self._written: pieces.Written | None = None
        # For each sharded model, the keys of its state dict's tensors.
        self._names: dict[int, dict[str, str]] = {}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            with torch_shards.reduced_by(self._reduce):
                yield
        finally:
            if not self._has_met:
                # This rank has failed, and the others are waiting.
                pieces.from_all_ranks(None)

    def write(self, store: BlobStore, models: list[Any]) -> list[File]:
        for model in models:
            if any(map(torch_shards.is_sharded, model.parameters())):
                state = model.state_dict(keep_vars=True)
                tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
                self._names[id(model)] = {n: self._tensors.add(t) for n, t in tensors.items()}
        self._has_met = True
        if len(signatures := set(pieces.from_all_ranks(self._tensors.signature))) > 1:
            raise (
                ClusterError(_ANOTHER_FAILED)
                if None in signatures
                else pieces.not_alike("the loop")
            )
        if not self._tensors.by_key:
            return []
        unreduced.check(self._cell, enumerate(models))
        metadata = self._tensors.save(folder := store.folder / "shards")
        own: dict[str, Blob] | None = None
        try:
            own = {path.name: store.take_file(path) for path in sorted(folder.iterdir())}
        finally:
            lists: Any = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
            dist.gather_object(own, lists)
        if lists:
            if None in lists:
                raise ClusterError(_ANOTHER_FAILED)
            blobs = {name: blob for each in lists for name, blob in each.items()}
            self._written = pieces.Written(self._tensors, metadata, blobs)
        return [File(name, blob) for name, blob in own.items()]

    def whole(self, value: object) -> contextlib.AbstractContextManager[None]:
        if not self._written:
            return contextlib.nullcontext()
        if (
            sum(each.nbytes for each in pieces.tensors_in(value, self._namespace))
            > self._model_bytes
        ):
            raise ClusterError("The model does not fit the notebook.")
        return torch_shards.reduced_by(self._written.reduce)

    def export(self, model: object, store: BlobStore) -> File | None:
        if self._written and (keys := self._names.get(id(model))):
            return File(pieces.METADATA, store.add(self._written.metadata_of(keys, _STORED_BLOBS)))
        return None

    def elsewhere(self, model: Parcel | None, store: BlobStore) -> list[Blob]:
        return store.missing(model.blobs) if model and self._written else []

    def _reduce(self, value: Any) -> Reduction:
        if torch_shards.is_mesh(value):
            raise ClusterError("A device mesh that the loop has made cannot be saved.")
        layout = outline_of(value.device_mesh), pieces.settled(value.placements)
        key = self._tensors.add(value)
        return torch_shards.from_checkpoint, (key, tuple(value.shape), value.dtype, *layout)


@contextlib.contextmanager
def loading(files: list[File], blobs: BlobStore, scratch: Path, meshes: Meshes) -> Iterator[None]:
    from torch.distributed.tensor import empty

    loaded: dict[str, Any] = {}

    def load(key: str, shape: tuple[int, ...], dtype: Any, mesh: Outline, placements: Any) -> Any:
        if key not in loaded:
            layout = {"device_mesh": meshes.find(mesh), "placements": placements}
            loaded[key] = empty(shape, dtype=dtype, **layout)
            reader.fill(key, loaded[key])
        return loaded[key].detach()

    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        for file in files:
            assert file.content
            (folder / Path(file.path).name).symlink_to(blobs.path(file.content))
        reader = pieces.Reader(folder)
        with torch_shards.loaded_by(load):
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def put(tensor: Any, data: Any) -> None:
    """Into a tensor of this pass, where it or the checkpoint's is sharded."""
    mine, saved = (
        (
            each.shape,
            each.dtype,
            getattr(each, "device_mesh", None),
            getattr(each, "placements", None),
        )
        for each in (tensor, data)
    )
    if mine != saved:
        raise ClusterError(
            f"The checkpoint has a tensor as {_line(data)}, and the cell as {_line(tensor)}. Shard "
            "the model in the same way, before the training loop, for any number of workers."
        )
    with torch.no_grad():
        tensor._local_tensor.copy_(data._local_tensor)


def _line(tensor: Any) -> str:
    return f"{tuple(tensor.shape)} {tensor.dtype}, {getattr(tensor, 'placements', 'not sharded')}"
