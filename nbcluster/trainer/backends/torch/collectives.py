"""`torch.distributed` in a cell: the process group is ready, and stays so for the next cell."""

import functools
import inspect
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import override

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


def install(context: Context) -> None:
    replacements: dict[str, Any] = dict.fromkeys(_COLLECTIVES, partial(_meet_first, context))
    replacements["init_process_group"] = partial(_init_process_group, context)
    replacements["destroy_process_group"] = _destroy
    for name in replacements.keys() & vars(dist).keys():
        override(dist, name, replacements[name])
        # Where the function is defined, and so where pickle looks for it.
        setattr(dist.distributed_c10d, name, getattr(dist, name))
    override(torch.multiprocessing, "spawn", partial(_spawn, context))
    for name in ("send", "recv", "recv_anysource"):
        override(dist.ProcessGroup, name, partial(_count_apart, context))


def _init_process_group(context: Context, original: Any, *args: Any, **kwargs: Any) -> None:
    """The backend, address and timeout are the run's, whatever the call asks for."""
    if not dist.is_initialized():
        original(*args, **kwargs)
        return
    given, gang = _arguments(original, args, kwargs), context.gang
    for name, actual in (("world_size", gang.ranks), ("rank", gang.rank)):
        if given.get(name, -1) not in (-1, None, actual):
            raise ClusterError(
                f"init_process_group was given {name}={given[name]!r}, but this is rank "
                f"{gang.rank} of {gang.ranks}. Leave out rank and world_size, or pass "
                "nbcluster.rank() and nbcluster.world_size()."
            )


def _destroy(original: Any, group: Any = None) -> None:
    if group is not None and group is not dist.group.WORLD:
        original(group)


def _spawn(
    context: Context, original: Any, fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any
) -> None:
    """The processes that a tutorial would start are the run's ranks."""
    order = context.cell.order
    if nprocs not in (len(order.peers), order.placement.local_ranks):
        raise ClusterError(
            f"spawn was asked for {nprocs} processes, but the run has {len(order.peers)} ranks, "
            "each of which calls the function. Pass nprocs=nbcluster.world_size()."
        )
    fn(order.rank if nprocs == len(order.peers) else order.placement.local_rank, *args)


def _meet_first(context: Context, original: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not context.running:
        return original(*args, **kwargs)
    # PyTorch pairs its own calls with ones in C++, as when a rank has run out of data.
    if sys._getframe(2).f_globals.get("__name__", "").startswith("torch."):
        return original(*args, **kwargs)
    name, given = original.__name__, _arguments(original, args, kwargs)
    if given.get("group") in (None, dist.group.WORLD):
        if name == "barrier":
            context.cell.files.share("barrier")
            if context.gang.device.type == "cuda" and "device_ids" not in given:
                # Or PyTorch warns that it has to guess the device.
                kwargs["device_ids"] = [context.gang.device.index]
        elif _COLLECTIVES[name] and torch.is_tensor(tensor := given["tensor"]):
            context.gang.meet(f"{name} of {tensor.numel()} x {tensor.dtype}")
        else:
            context.gang.meet(name)
    return original(*args, **kwargs)


def _count_apart(context: Context, original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    if not context.running:
        return original(group, *args, **kwargs)
    before = context.gang.operations()
    try:
        return original(group, *args, **kwargs)
    finally:
        context.gang.messages += context.gang.operations() - before
