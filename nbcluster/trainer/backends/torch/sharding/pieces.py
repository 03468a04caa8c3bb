"""Sharded tensors as the files of `torch.distributed.checkpoint`: one for each shard."""

import contextlib
import pickle
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nbcluster.protocol.blobs import blob_of
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import Blob
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import torch_shards
from nbcluster.shipping.packing import Packer, stored_buffer
from nbcluster.trainer.backends.torch.sharding import meshes

METADATA = ".metadata"


def memory_of(tensor: Any) -> Hashable:
    """Equal for a tensor and what `detach` makes of it."""
    local = tensor._local_tensor
    storage = local.untyped_storage()._cdata
    return (
        storage,
        local.storage_offset(),
        local.stride(),
        tensor.shape,
        tensor.dtype,
        tensor.placements,
    )


def settled(placements: tuple[Any, ...]) -> tuple[Any, ...]:
    """A sum that is still in parts, such as a gradient's norm, is saved as its value."""
    from torch.distributed.tensor import Replicate

    return tuple(Replicate() if each.is_partial() else each for each in placements)


def tensors_in(value: object, namespace: Mapping[str, Any]) -> list[Any]:
    """The sharded ones, in the order of pickling. Raises if the value cannot be pickled."""
    found = []

    def note(each: Any) -> Reduction:
        if torch_shards.is_sharded(each):
            meshes.outline_of(each.device_mesh)
            found.append(each)
        return torch_shards.no_mesh, ()

    with torch_shards.reduced_by(note):
        _Finder(namespace).add(value)
    return found


class _Finder(Packer):
    """Passes over data that can hold no sharded tensor, since pickling it may copy all of it."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if (
            (kind in (np.ndarray, np.memmap) and not value.dtype.hasobject)
            or (kind in (torch.Tensor, torch.nn.Parameter) and not vars(value))
            or str(kind.__module__).startswith(("pyarrow.", "datasets.arrow_dataset"))
        ):
            return torch_shards.no_mesh, ()
        return super().reducer_override(value)


def from_all_ranks(value: object) -> list[Any]:
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


class Tensors:
    """Numbered as they are added. All ranks must add theirs in the same order."""

    def __init__(self) -> None:
        self.by_key: dict[str, Any] = {}
        self._keys: dict[Hashable, str] = {}
        self._history: list[object] = []

    def add(self, tensor: Any) -> str:
        memory = memory_of(tensor) if torch_shards.is_sharded(tensor) else id(tensor)
        key = self._keys.setdefault(memory, str(len(self._keys)))
        if key not in self.by_key:
            self.by_key[key] = tensor
            self._history.append(
                (tuple(tensor.shape), tensor.dtype, getattr(tensor, "placements", ()))
            )
        return key

    def key_of(self, tensor: Any) -> str:
        return self._keys[memory_of(tensor)]

    @property
    def signature(self) -> str:
        return blob_of(repr(self._history).encode()).digest

    def save(self, folder: Path) -> Any:
        """A collective. Returns the metadata, which rank 0 has also written."""
        import torch.distributed.checkpoint as dcp

        state = {key: _ready(tensor) for key, tensor in self.by_key.items()}
        # With a file for each, a frozen weight is the same blob in every checkpoint.
        writer: Any = dcp.FileSystemWriter(folder, single_file_per_rank=False, sync_files=False)
        # It would name this temporary folder.
        writer.storage_meta = lambda: None
        # A buffer may differ between the ranks, and the model that comes back has rank 0's.
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        with _first_cause():
            return dcp.save(state, storage_writer=writer, planner=planner)


def _ready(tensor: Any) -> Any:
    tensor = tensor.detach()
    if torch_shards.is_sharded(tensor) and settled(tensor.placements) != tensor.placements:
        return tensor.redistribute(placements=settled(tensor.placements))
    return tensor


@contextlib.contextmanager
def _first_cause() -> Iterator[None]:
    """PyTorch's own error is no `Exception`, and buries a full disk under each rank's stack."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


class Written:
    """What rank 0 knows once all ranks have saved: enough to name each piece, and hold none."""

    def __init__(self, tensors: Tensors, metadata: Any, blobs: Mapping[str, Blob]) -> None:
        self._tensors, self._metadata, self._blobs = tensors, metadata, blobs
        self._pieces: dict[str, list[tuple[tuple[int, ...], Blob]]] = {}
        for index, place in metadata.storage_data.items():
            piece = tuple(index.offset), blobs[place.relative_path]
            self._pieces.setdefault(index.fqn, []).append(piece)

    def reduce(self, value: Any) -> Reduction:
        if torch_shards.is_mesh(value):
            return torch_shards.no_mesh, ()
        pieces = [
            (at, stored_buffer(blob)) for at, blob in self._pieces[self._tensors.key_of(value)]
        ]
        return torch_shards.from_pieces, (
            tuple(value.shape),
            value.dtype,
            value.device.type,
            pieces,
        )

    def metadata_of(self, keys: Mapping[str, str], blob_folder: str) -> bytes:
        """For a checkpoint of only these tensors, under their names, whose files are the blobs."""
        from torch.distributed.checkpoint.metadata import MetadataIndex

        old, places = self._metadata, {}
        for name, key in keys.items():
            for chunk in old.state_dict_metadata[key].chunks:
                place = old.storage_data[MetadataIndex(key, chunk.offsets)]
                path = f"{blob_folder}/{self._blobs[place.relative_path].digest}"
                places[MetadataIndex(name, chunk.offsets)] = replace(place, relative_path=path)
        tensors = {name: old.state_dict_metadata[key] for name, key in keys.items()}
        own = {"state_dict_metadata": tensors, "storage_data": places}
        return pickle.dumps(replace(old, **own, planner_data=None, storage_meta=None))


class Reader:
    """Each rank reads by itself, and only the files that overlap its own shards."""

    def __init__(self, folder: Path) -> None:
        import torch.distributed.checkpoint as dcp

        self._reader: Any = dcp.FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        # Or it would be read again for each tensor.
        self._reader.read_metadata = lambda *_, **__: metadata

    def fill(self, key: str, tensor: Any) -> None:
        import torch.distributed.checkpoint as dcp

        with _first_cause(), warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load({key: tensor}, storage_reader=self._reader, no_dist=True)


def not_alike(what: str) -> ClusterError:
    return ClusterError(f"The ranks do not have the same sharded tensors in {what}.")
