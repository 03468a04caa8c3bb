"""Random values for a sharded tensor: the rows of what one process would draw.

On CPUs each rank would draw from its own generator, and ours are in step, so all shards would be
equal. On GPUs PyTorch sees to this itself.
"""

from functools import partial
from typing import Any

import torch

from nbcluster.trainer.backends.torch.sharding.fsdp import own_part
from nbcluster.trainer.core.overrides import override

# DTensor's dispatcher does not take these for random, in some or all of their forms.
_UNKNOWN = "bernoulli_", "random_", "exponential_", "log_normal_", "geometric_", "cauchy_"


def install(package: Any) -> None:
    override(type(package.DTensor._op_dispatcher), "_dispatch_get_local_results_slow_path", _draw)
    for name in _UNKNOWN:
        override(package.DTensor, name, partial(_fill, name))
    override(torch.nn.init, "_no_grad_trunc_normal_", partial(_truncated, package.DTensor))
    for layer in (torch.nn.Embedding, torch.nn.EmbeddingBag):
        override(layer, "_fill_padding_idx_with_zero", partial(_zero_padding, package.DTensor))


def _draw(original: Any, dispatcher: Any, operation: Any, args: Any, call: Any) -> Any:
    if (
        operation not in dispatcher._random_ops
        or args[0].device.type != "cpu"
        or not call.compute_mesh._is_current_rank_part_of_mesh()
    ):
        return original(dispatcher, operation, args, call)
    like, layout, aten = args[0], call.output_sharding.output_spec, torch.ops.aten
    with torch.no_grad():
        reads_values = operation in (aten.bernoulli.default, aten.native_dropout.default)
        source = like.full_tensor() if reads_values else _whole_like(like)
        whole = operation(source, *args[1:], **call.local_kwargs)
        if isinstance(whole, tuple):
            return tuple(own_part(*pair)._local_tensor for pair in zip(whole, layout, strict=True))
        own = own_part(whole, layout)._local_tensor
        return like._local_tensor.copy_(own) if whole is source else own


def _fill(name: str, original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if tensor.device.type != "cpu":
        return original(tensor, *args, **kwargs)
    return tensor.copy_(own_part(getattr(_whole_like(tensor), name)(*args, **kwargs), tensor))


def _truncated(sharded: Any, original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """It draws again until all values fit, which each rank would judge by its own shard."""
    if not isinstance(tensor, sharded) or tensor.device.type != "cpu":
        return original(tensor, *args, **kwargs)
    with torch.no_grad():
        return tensor.copy_(own_part(original(_whole_like(tensor), *args, **kwargs), tensor))


def _whole_like(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _zero_padding(sharded: Any, original: Any, layer: Any) -> None:
    """PyTorch would zero a gathered copy of the row."""
    weight = layer.weight
    if not isinstance(weight, sharded) or layer.padding_idx is None or weight.is_meta:
        original(layer)
        return
    rows = torch.arange(layer.num_embeddings, device="cpu")[:, None] == layer.padding_idx
    mask = own_part(rows.expand(weight.shape), weight)._local_tensor
    with torch.no_grad():
        weight._local_tensor.masked_fill_(mask.to(weight.device), 0)
