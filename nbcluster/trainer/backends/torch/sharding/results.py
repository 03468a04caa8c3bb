"""A cell's sharded results. Those that fit the notebook come back whole, and the others stay."""

import contextlib
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from dask.utils import format_bytes

from nbcluster.shipping import kinds, remote_values
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import torch_shards
from nbcluster.shipping.remote_values import Staying
from nbcluster.shipping.results import is_machinery
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.torch.gang import Gang
from nbcluster.trainer.backends.torch.sharding import folders, pieces, unreduced


@contextlib.contextmanager
def returning(
    cell: Cell, gang: Gang, inputs: Mapping[str, Any], namespace: Mapping[str, Any]
) -> Iterator[dict[str, Staying]]:
    gang.meet("the end of the cell")
    unreduced.check(cell, namespace.items())
    plan = [_choose(cell, inputs, namespace) if gang.rank == 0 else None]
    dist.broadcast_object_list(plan)
    assert plan[0]
    coming, staying = plan[0]
    found = {name: _tensors_of(name, namespace) for name in coming}
    signatures = pieces.from_all_ranks({name: _added(found[name]).signature for name in coming})
    for name in coming:
        if len({each[name] for each in signatures}) > 1:
            del found[name]
            description = f"{type(namespace.get(name)).__name__} whose shards not every rank has"
            staying[name] = Staying(description, can_travel=False)
    tensors = _added([tensor for each in found.values() for tensor in each])
    if len(set(pieces.from_all_ranks(tensors.signature))) > 1:
        raise pieces.not_alike("the cell's variables")
    written = _bring(cell, gang, tensors) if tensors.by_key else None
    with torch_shards.reduced_by(written.reduce if written else _only_meshes):
        yield staying


def _choose(
    cell: Cell, inputs: Mapping[str, Any], namespace: Mapping[str, Any]
) -> tuple[list[str], dict[str, Staying]]:
    """Modules come first, from the largest. What shares a tensor with one that stays, stays."""
    spec, remote = cell.spec, set(map(id, (remote_values.store or {}).values()))
    values = {name: value for name, value in namespace.items() if not is_machinery(name)}
    old = {
        name for name, value in values.items() if id(value) in remote and inputs.get(name) is value
    }
    old -= set(spec.outputs)
    staying = {
        name: Staying("DeviceMesh", can_travel=False)
        for name, value in values.items()
        if torch_shards.is_mesh(value) and name not in old
    }
    found = {name: tensors for name in values if (tensors := _tensors_of(name, namespace))}
    sizes = {name: sum(tensor.nbytes for tensor in found[name]) for name in found}
    memory = {name: set(map(pieces.memory_of, found[name])) for name in found}
    modules = {name for name in found if isinstance(values[name], torch.nn.Module)}
    held: set[Hashable] = set().union(*(memory[name] for name in old & found.keys()))
    coming, counted, room = list[str](), set[int](), spec.limits.model_bytes
    for name in sorted(found.keys() - old, key=lambda n: (n not in modules, -sizes[n], n)):
        new = sum(tensor.nbytes for tensor in found[name] if id(tensor) not in counted)
        has_weights = any(isinstance(tensor, torch.nn.Parameter) for tensor in found[name])
        limit = room if has_weights else min(room, spec.limits.return_bytes)
        if name in spec.outputs or (new <= limit and held.isdisjoint(memory[name])):
            coming.append(name)
            counted.update(map(id, found[name]))
            room = max(0, room - new)
            continue
        if name in modules:
            held |= memory[name]
        models = (other for other in coming if kinds.kind_of(values[other]).is_model)
        copies = tuple(other for other in models if not memory[other].isdisjoint(memory[name]))
        kind = torch_shards.plain_class(values[name]).__name__
        description = f"sharded {kind} of {format_bytes(sizes[name])}"
        staying[name] = Staying(description, can_travel=True, copies=copies)
    return coming, staying


def _tensors_of(name: str, namespace: Mapping[str, Any]) -> list[Any]:
    try:
        return pieces.tensors_in(namespace[name], namespace)
    except Exception:
        # It stays, like any value that cannot be pickled.
        return []


def _added(found: list[Any]) -> pieces.Tensors:
    tensors = pieces.Tensors()
    for tensor in found:
        tensors.add(tensor)
    return tensors


def _bring(cell: Cell, gang: Gang, tensors: pieces.Tensors) -> pieces.Written | None:
    """To rank 0's disk, and never into its memory."""
    store = cell.checkpoints.blobs
    with tempfile.TemporaryDirectory(dir=cell.checkpoints.workspace.scratch) as name:
        metadata = tensors.save(folder := Path(name))
        folders.gather(folder, gang.own_group)
        if gang.rank:
            return None
        blobs = {path.name: store.take_file(path) for path in list(folder.glob("*.distcp"))}
    return pieces.Written(tensors, metadata, blobs)


def _only_meshes(value: Any) -> Reduction:
    if not torch_shards.is_mesh(value):
        raise KeyError("It is sharded, and stays on the workers.")
    return torch_shards.no_mesh, ()
