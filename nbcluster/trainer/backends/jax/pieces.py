"""A split array's pieces, and bringing them to a rank that needs it whole."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl

from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import jax_shards
from nbcluster.shipping.kinds.jax_shards import Box, Piece, is_split
from nbcluster.shipping.packing import Packer
from nbcluster.trainer.core.gang import Gang

Gather = Callable[[Any], np.ndarray]


def own_pieces(array: Any) -> dict[Box, np.ndarray | None]:
    """Each piece's bytes on the one rank that answers for it, and None on the others."""
    if getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        raise ValueError("The array is yet to be summed over its mesh.")
    here = {shard.device: shard.data for shard in array.addressable_shards}
    owners: dict[Box, Any] = {}
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        owners.setdefault(jax_shards.box_of(index, array.shape), device)
    return {
        box: jax_shards.bytes_of(here[device]) if device in here else None
        for box, device in sorted(owners.items())
    }


def all_pieces(gang: Gang, array: Any) -> Iterator[Piece]:
    """One at a time. Each is a collective."""
    for box, data in own_pieces(array).items():
        size = math.prod(end - start for start, end in box) * array.dtype.itemsize
        own = np.zeros(size, np.uint8) if data is None else data
        yield box, gang.sum_ranks(own, f"gather {array.shape} {box}")


def whole(gang: Gang, array: Any) -> np.ndarray:
    return joined(array, all_pieces(gang, array))


def joined(array: Any, pieces: Iterable[Piece]) -> np.ndarray:
    return jax_shards.assemble(jax_shards.whole_box(array.shape), array.dtype, pieces)


class Gathering:
    """In one process, any array converts to NumPy. So here a split one does, on all ranks at once.
    That is also how Keras gets and saves weights."""

    def __init__(self) -> None:
        self._gather: Gather | None = None

    def install(self) -> None:
        original = ArrayImpl._value.fget

        def value(array: Any) -> Any:
            gather = self._gather
            is_ours = gather and not array.is_deleted() and is_split(array)
            if gather and is_ours and threading.current_thread() is threading.main_thread():
                (values := gather(array)).flags.writeable = False
                return values
            return original(array)

        ArrayImpl._value = property(value)

    @contextlib.contextmanager
    def by(self, gather: Gather | None) -> Iterator[None]:
        """With None, JAX refuses."""
        before, self._gather = self._gather, gather
        try:
            yield
        finally:
            self._gather = before


class SplitArrays:
    """Numbered as they are met, which is alike on all ranks if their `signature` is."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.numbers: dict[int, int] = {}

    def add(self, array: Any) -> int:
        if self.numbers.setdefault(id(array), len(self.arrays)) == len(self.arrays):
            self.arrays.append(array)
        return self.numbers[id(array)]

    @property
    def signature(self) -> str:
        return repr([(a.shape, a.dtype, getattr(a.sharding, "spec", None)) for a in self.arrays])


class Contents(SplitArrays):
    """What pickling a value would meet. Nothing is copied."""

    def __init__(self, value: object, namespace: Mapping[str, Any]) -> None:
        super().__init__()
        self.has_arrays = self.has_meshes = self.has_failed = False
        packer = Packer(namespace)
        try:
            with jax_shards.reduced_by(self._note):
                packer.add(value)
        except Exception:
            self.arrays, self.has_failed = [], True
        self.has_weights = packer.weight_bytes > 0
        self.size = sum(array.nbytes for array in self.arrays)

    def _note(self, value: Any) -> Reduction:
        if not isinstance(value, jax.Array):
            self.has_meshes = True
        else:
            self.has_arrays = True
            if is_split(value):
                self.add(value)
        return tuple, ()


def as_whole(pieces: Mapping[int, list[Piece]], value: Any) -> Reduction | None:
    """For the notebook. `pieces` has those of each split array, by its id."""
    if isinstance(value, jax.sharding.Mesh):
        return jax_shards.mesh_of_one, jax_shards.outline(value)[:2]
    if not isinstance(value, jax.Array):
        return jax_shards.no_mesh, ()
    if id(value) in pieces:
        return jax_shards.from_pieces, (*jax_shards.traits(value), pieces[id(value)])
    return None
