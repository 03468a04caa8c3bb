"""How JAX's meshes, and arrays that lie on them, travel. Imported only where JAX already is.

No rank can pickle a split array by itself. The trainer has the ranks write their pieces, and says
here what stands for each array: a place in a checkpoint, or all of its pieces.
"""

import contextlib
import math
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax._src.config import enable_x64
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from nbcluster.shipping.context import setting
from nbcluster.shipping.functions import Reduction

# Where a piece begins and ends, along each axis.
Box = tuple[tuple[int, int], ...]
# With its bytes.
Piece = tuple[Box, Any]
# Takes an array or a mesh. None leaves it to travel as it would alone.
Reducer = Callable[[Any], Reduction | None]

reducer: ContextVar[Reducer | None] = ContextVar("reducer", default=None)
# The pieces of a checkpoint's array, by its number.
_loader: ContextVar[Callable[[int], list[Piece]]] = ContextVar("loader")


def reduced_by(own: Reducer) -> contextlib.AbstractContextManager[None]:
    return setting(reducer, own)


def loaded_by(own: Callable[[int], list[Piece]]) -> contextlib.AbstractContextManager[None]:
    return setting(_loader, own)


def is_split(array: Any) -> bool:
    """Whether some rank lacks a part of it."""
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def box_of(index: tuple[slice, ...], shape: tuple[int, ...]) -> Box:
    return tuple(span.indices(size)[:2] for span, size in zip(index, shape, strict=True))


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def bytes_of(values: Any) -> np.ndarray:
    """Of any type: NumPy would not give up the buffer of a bfloat16."""
    return np.asarray(values, order="C").reshape(-1).view(np.uint8)


def only_piece(array: Any) -> list[Piece]:
    # Not of a memoryview: Python crashes on collecting a cycle with one that is still exported.
    data: Any = bytes_of(array)
    return [(whole_box(array.shape), pickle.PickleBuffer(data))]


def traits(array: Any) -> tuple[tuple[int, ...], str, bool]:
    return array.shape, array.dtype.name, array.weak_type


def assemble(wanted: Box, dtype: Any, pieces: Any) -> np.ndarray:
    """It is a copy, since a piece may lie in a file, and JAX may write over what it is given."""
    values = np.empty([end - start for start, end in wanted], dtype)
    for box, data in pieces:
        common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, wanted, strict=True))
        if all(start < end for start, end in common):
            piece = np.frombuffer(data, dtype).reshape([end - start for start, end in box])
            values[_within(common, wanted)] = piece[_within(common, box)]
    return values


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(inner, outer, strict=True))


def from_pieces(
    shape: tuple[int, ...],
    dtype: str,
    is_weak: bool,
    pieces: list[Piece] | int,
    mesh: Any = None,
    spec: tuple[Any, ...] = (),
) -> Any:
    """On a mesh, a rank reads only its own part, whatever the number of ranks that saved it."""
    found, kind = (
        _loader.get()(pieces) if isinstance(pieces, int) else pieces,
        jax.numpy.dtype(dtype),
    )

    def part(index: tuple[slice, ...]) -> np.ndarray:
        return assemble(box_of(index, shape), kind, found)

    # The sender's settings may be applied only after its values.
    with enable_x64(True) if kind.itemsize >= 8 else contextlib.nullcontext():
        if mesh is None:
            array = jax.device_put(assemble(whole_box(shape), kind, found))
        else:
            array = jax.make_array_from_callback(shape, _sharding(mesh, spec, shape), part)
    if is_weak:
        array.aval = array.aval.update(weak_type=True)
    return array


def _sharding(mesh: Any, spec: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
    """What no longer divides, as an epoch's last batch may not, is on every device."""
    try:
        (sharding := NamedSharding(mesh, PartitionSpec(*spec))).shard_shape(shape)
    except ValueError:
        return NamedSharding(mesh, PartitionSpec())
    return sharding


def outline(mesh: Any) -> tuple[Any, ...]:
    return mesh.axis_names, tuple(kind.name for kind in mesh.axis_types), mesh.device_ids.tolist()


def mesh_here(names: tuple[str, ...], kinds: tuple[str, ...], ids: Any) -> Any:
    """For a checkpoint's mesh: the one with those axes that the cell's arrays now lie on."""
    on_meshes = (each.sharding for each in jax.live_arrays())
    meshes = dict.fromkeys(each.mesh for each in on_meshes if isinstance(each, NamedSharding))
    alike = [mesh for mesh in meshes if outline(mesh)[:2] == (names, kinds)]
    if alike:
        return max(alike, key=lambda mesh: (mesh.device_ids.tolist() == ids, mesh.size))
    devices, old = {device.id: device for device in jax.devices()}, np.array(ids)
    if set(old.flat) == devices.keys():
        return _mesh([devices[each] for each in old.flat], old.shape, names, kinds)
    # The longest axis takes up the difference.
    shape, longest = list(old.shape), int(np.argmax(old.shape))
    shape[longest] = 1
    shape = [1] * old.ndim if len(devices) % math.prod(shape) else shape
    shape[longest] = -1
    return _mesh(jax.devices(), shape, names, kinds)


def mesh_of_one(names: tuple[str, ...], kinds: tuple[str, ...]) -> Any:
    """For a model that comes back whole, and names its mesh."""
    return _mesh(jax.local_devices()[:1], [1] * len(names), names, kinds)


def no_mesh() -> None:
    """In the place of a Keras DeviceMesh."""


def _mesh(devices: list[Any], shape: Any, names: tuple[str, ...], kinds: tuple[str, ...]) -> Any:
    types = tuple(jax.sharding.AxisType[kind] for kind in kinds)
    return Mesh(np.array(devices).reshape(shape), names, types)
