"""A cell's split results. Those that fit the notebook come back whole, and the others stay."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from dask.utils import format_bytes

from nbcluster.protocol.spec import Blob
from nbcluster.shipping import remote_values
from nbcluster.shipping.kinds import jax_shards
from nbcluster.shipping.kinds.jax_shards import Box
from nbcluster.shipping.packing import stored_buffer
from nbcluster.shipping.remote_values import Staying
from nbcluster.shipping.results import is_machinery
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.jax import pieces
from nbcluster.trainer.backends.jax.pieces import Contents, Gathering
from nbcluster.trainer.core.gang import Gang

_PURPOSE = "the end of the cell"


@contextlib.contextmanager
def returning(
    cell: Cell,
    gang: Gang,
    gathering: Gathering,
    inputs: Mapping[str, Any],
    namespace: Mapping[str, Any],
) -> Iterator[dict[str, Staying]]:
    remote = set(map(id, (remote_values.store or {}).values()))
    found = {
        name: Contents(value, namespace)
        for name, value in namespace.items()
        if name in cell.spec.outputs
        or not (is_machinery(name) or (id(value) in remote and inputs.get(name) is value))
    }
    plan = None if gang.rank else _choose(cell, found, namespace)
    own = {name: contents.signature for name, contents in found.items() if contents.arrays}
    plans, signatures = zip(*gang.gather_objects((plan, own), _PURPOSE), strict=True)
    coming, staying = plans[0]
    brought: dict[int, list[tuple[Box, Blob]]] = {}
    for name in coming:
        if len({each.get(name) for each in signatures}) > 1:
            description = f"{type(namespace.get(name)).__name__} whose shards not every rank has"
            staying[name] = Staying(description, can_travel=False)
            continue
        # Rank 0 may know under two names what the others know under one.
        is_new = [float(id(array) not in brought) for array in found[name].arrays]
        for array, is_wanted in zip(found[name].arrays, gang.broadcast(is_new), strict=True):
            if is_wanted:
                brought[id(array)] = _bring(cell, gang, array)
    stored = {key: [(box, stored_buffer(b)) for box, b in each] for key, each in brought.items()}

    def read(array: Any) -> np.ndarray:
        """Rank 0 goes on alone, and may save a model for a notebook with another back end."""
        store = cell.checkpoints.blobs
        return pieces.joined(array, ((box, store.open(blob)) for box, blob in brought[id(array)]))

    with gathering.by(read), jax_shards.reduced_by(partial(pieces.as_whole, stored)):
        yield staying


def _choose(
    cell: Cell, found: Mapping[str, Contents], namespace: Mapping[str, Any]
) -> tuple[list[str], dict[str, Staying]]:
    """Models come first, from the largest."""
    spec, coming, staying = cell.spec, list[str](), dict[str, Staying]()
    counted, room = set[int](), spec.limits.model_bytes
    for name in sorted(found, key=lambda n: (not found[n].has_weights, -found[n].size, n)):
        contents, kind = found[name], type(namespace[name]).__name__
        new = sum(array.nbytes for array in contents.arrays if id(array) not in counted)
        limit = room if contents.has_weights else min(room, spec.limits.return_bytes)
        if contents.has_meshes and not (contents.has_arrays or contents.has_failed):
            staying[name] = Staying(f"{kind} for the workers' devices", can_travel=False)
        elif new > limit and name not in spec.outputs:
            description = f"sharded {kind} of {format_bytes(contents.size)}"
            staying[name] = Staying(description, can_travel=True)
        elif contents.arrays:
            coming.append(name)
            counted.update(contents.numbers)
            room = max(0, room - new)
    return coming, staying


def _bring(cell: Cell, gang: Gang, array: Any) -> list[tuple[Box, Blob]]:
    """To rank 0's disk, and only one piece at a time into its memory."""
    store = cell.checkpoints.blobs
    each = pieces.all_pieces(gang, array)
    return [(box, store.add(data.data)) for box, data in each if gang.rank == 0]
