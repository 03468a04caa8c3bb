"""`torch.distributed` in a cell: the process group is ready, and stays so for the next cell."""

import functools
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch.context import Current, overrides, running_cell

# Whether the first argument has the same size and type on all ranks.
_COLLECTIVES = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce"), True),
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single", "gather"), False),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"), False),
    **dict.fromkeys(("scatter", "all_to_all", "all_to_all_single", "barrier"), False),
    **dict.fromkeys(("all_gather_object", "gather_object"), False),
    **dict.fromkeys(("broadcast_object_list", "scatter_object_list"), False),
}
_signature = functools.cache(inspect.signature)


def _arguments(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(_signature(function).bind(*args, **kwargs).arguments)


def subgroups() -> list[Any]:
    return [group for group in dist.distributed_c10d._world.pg_map if group is not dist.group.WORLD]


@overrides(dist, "init_process_group")
def _init_process_group(original: Any, *args: Any, **kwargs: Any) -> None:
    """The backend, address and timeout are the run's, whatever the call asks for."""
    if not dist.is_initialized():
        original(*args, **kwargs)
        return
    given, gang = _arguments(original, args, kwargs), running_cell().gang
    for name, actual in (("world_size", gang.ranks), ("rank", gang.rank)):
        if given.get(name, -1) not in (-1, None, actual):
            raise ClusterError(
                f"init_process_group was given {name}={given[name]!r}, but this is rank "
                f"{gang.rank} of {gang.ranks}. Leave out rank and world_size, or pass "
                "nbcluster.rank() and nbcluster.world_size()."
            )


@overrides(dist, "destroy_process_group")
def _destroy(original: Any, group: Any = None) -> None:
    if group is not None and group is not dist.group.WORLD:
        original(group)


@overrides(torch.multiprocessing, "spawn")
def _spawn(original: Any, fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    """The processes that a tutorial would start are the run's ranks."""
    order = running_cell().scene.order
    if nprocs not in (len(order.peers), order.placement.local_ranks):
        raise ClusterError(
            f"spawn was asked for {nprocs} processes, but the run has {len(order.peers)} ranks, "
            "each of which calls the function. Pass nprocs=nbcluster.world_size()."
        )
    fn(order.rank if nprocs == len(order.peers) else order.placement.local_rank, *args)


@overrides(dist, *(name for name in _COLLECTIVES if hasattr(dist, name)))
def _meet_first(original: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (cell := Current.cell) is None:
        return original(*args, **kwargs)
    # PyTorch pairs its own calls with ones in C++, as when a rank has run out of data.
    if sys._getframe(2).f_globals.get("__name__", "").startswith("torch."):
        return original(*args, **kwargs)
    name, given = original.__name__, _arguments(original, args, kwargs)
    if given.get("group") in (None, dist.group.WORLD):
        if name == "barrier":
            cell.files.barrier()
            if cell.gang.device.type == "cuda" and "device_ids" not in given:
                # Or PyTorch warns that it has to guess the device.
                kwargs["device_ids"] = [cell.gang.device.index]
        elif _COLLECTIVES[name] and torch.is_tensor(tensor := given["tensor"]):
            cell.gang.meet(f"{name} of {tensor.numel()} x {tensor.dtype}")
        else:
            cell.gang.meet(name)
    return original(*args, **kwargs)


@overrides(dist.ProcessGroup, "send", "recv", "recv_anysource")
def _count_apart(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    if (cell := Current.cell) is None:
        return original(group, *args, **kwargs)
    before = cell.gang.operations()
    try:
        return original(group, *args, **kwargs)
    finally:
        cell.gang.messages += cell.gang.operations() - before
