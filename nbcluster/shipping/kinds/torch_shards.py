"""How sharded tensors and modules travel. Imported only where PyTorch already is.

No rank can pickle one by itself. The trainer first has all ranks write their shards, and then says
here what stands for each tensor: a place in a checkpoint, or all of its pieces.
"""

import contextlib
import io
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping import kinds
from nbcluster.shipping.context import setting
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import Kind, torch_tensors

# Takes a sharded tensor, or a device mesh.
Reducer = Callable[[Any], Reduction]

_reducer: ContextVar[Reducer | None] = ContextVar("reducer", default=None)
_loader: ContextVar[Callable[..., Any]] = ContextVar("loader")
_OF_SHARDING = ("torch.distributed.fsdp.", "torch.distributed.tensor.")
_MARKS = (
    *("__composable_api_state_key", "_is_fsdp_managed_module", "_fsdp_use_orig_params"),
    # Those of a model that transformers has sharded as it loaded it.
    *("_is_distributed_loading_by_transformers", "_mesh_manager", "_fsdp_size"),
)


def _class_if_loaded(module: str, name: str) -> Any:
    """Importing these takes a second."""
    return getattr(sys.modules.get(f"torch.distributed.{module}"), name, ())


def is_sharded(value: object) -> bool:
    return issubclass(type(value), _class_if_loaded("tensor", "DTensor"))


def is_mesh(value: object) -> bool:
    return issubclass(type(value), _class_if_loaded("device_mesh", "DeviceMesh"))


def is_sharded_module(value: object) -> bool:
    return issubclass(type(value), _class_if_loaded("fsdp", "FSDPModule"))


def kind_of_type(cls: type) -> Kind | None:
    if issubclass(cls, _class_if_loaded("tensor", "DTensor")):
        return _SHARDED
    if any(base.__name__ == "PreTrainedConfig" for base in cls.__mro__):
        usual = kinds.kind_by_pickling(cls)
        return replace(usual, reduce=partial(_reduce_config, usual))
    return _MESH if issubclass(cls, _class_if_loaded("device_mesh", "DeviceMesh")) else None


def reduced_by(reducer: Reducer) -> contextlib.AbstractContextManager[None]:
    return setting(_reducer, reducer)


def loaded_by(loader: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return setting(_loader, loader)


def _reduce(value: Any) -> Reduction:
    if reducer := _reducer.get():
        return reducer(value)
    raise ClusterError(f"A {type(value).__name__} belongs to all ranks, and cannot travel alone.")


def _reduce_tensor(tensor: Any) -> Reduction:
    build, arguments = _reduce(tensor)[:2]
    is_leaf, is_parameter = tensor.is_leaf, isinstance(tensor, torch.nn.Parameter)
    own = {name: value for name, value in vars(tensor).items() if name != "_is_param"}
    extras = is_leaf and tensor.requires_grad, tensor.grad if is_leaf else None, own
    return _tensor, (build, arguments, is_parameter), extras, None, None, torch_tensors._set_extras


def _reduce_config(usual: Kind, config: Any) -> Reduction:
    """With its `distributed_config`, a whole model would look for other ranks as it is saved."""
    if _reducer.get() and vars(config).get("distributed_config"):
        state = {
            name: value for name, value in vars(config).items() if name != "distributed_config"
        }
        return *config.__reduce_ex__(5)[:2], state, None, None, kinds.replace_attributes
    return usual.reduce(config) if usual.reduce else NotImplemented


def _tensor(build: Callable[..., Any], arguments: tuple[Any, ...], is_parameter: bool) -> Any:
    tensor = build(*arguments)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def from_checkpoint(*description: Any) -> Any:
    """This rank's shard, whatever the number of ranks that saved it."""
    return _loader.get()(*description)


def from_pieces(
    shape: tuple[int, ...], dtype: Any, device: str, pieces: list[tuple[tuple[int, ...], Any]]
) -> Any:
    """Each piece has its offsets, and its file as `torch.distributed.checkpoint` wrote it."""
    whole = torch.empty(shape, dtype=dtype, device=torch_tensors.device_here(device))
    for offsets, data in pieces:
        piece = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        place = (slice(at, at + size) for at, size in zip(offsets, piece.shape, strict=True))
        whole[tuple(place)] = piece
    return whole


def no_mesh() -> None:
    """A whole model has none."""


def plain_class(module: Any) -> type:
    """`fully_shard` gives a module a class of its own."""
    cls: Any = type(module)
    return cls.__mro__[cls._orig_cls_mro_index] if is_sharded_module(module) else cls  # type: ignore[no-any-return]


def plain_state(state: Any) -> Any:
    """A module's attributes, less the hooks and marks that sharding has added."""
    if _reducer.get() is None or type(state) is not dict:
        return state
    hooks = {name: found for name, found in state.items() if _is_table_of_hooks(name, found)}
    added = {key for found in hooks.values() for key in found if _is_of_sharding(found[key])}
    plain = {n: v for n, v in state.items() if not n.startswith(_MARKS) and not _is_of_sharding(v)}
    for name, found in hooks.items():
        plain[name] = type(found)((key, hook) for key, hook in found.items() if key not in added)
    return plain


def _is_table_of_hooks(name: str, value: object) -> bool:
    return name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _is_of_sharding(hook: Any) -> bool:
    """By where its code is, since a wrapper takes the name of what it wraps."""
    if is_sharded(hook) or isinstance(hook, torch.nn.Module) or not callable(hook):
        return False
    # PyTorch wraps some hooks, and `functools.partial` others.
    hook = getattr(hook, "hook", None) or getattr(hook, "func", hook)
    homes = (
        type(getattr(hook, "__self__", None)).__module__,
        getattr(hook, "__globals__", {}).get("__name__", ""),
        getattr(hook, "__module__", None) or "",
    )
    return any(home.startswith(_OF_SHARDING) for home in homes)


_SHARDED = Kind(
    _reduce_tensor,
    weight_bytes=lambda tensor: int(isinstance(tensor, torch.nn.Parameter) and tensor.nbytes),
)
_MESH = Kind(lambda mesh: _reduce(mesh) if _reducer.get() else NotImplemented)
