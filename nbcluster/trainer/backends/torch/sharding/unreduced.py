"""Noticing weights that `fully_shard` was not given, which each rank trains on its own rows."""

from collections.abc import Iterable
from typing import Any

import torch

from nbcluster.shipping.kinds import torch_shards
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.torch.frozen import fingerprint
from nbcluster.trainer.backends.torch.sharding import pieces


def check(cell: Cell, values: Iterable[tuple[object, Any]]) -> None:
    """A collective. By the weights' values, since a library may reduce their gradients itself."""
    weights = {
        (name, path): weight
        for name, value in values
        if issubclass(type(value), torch.nn.Module)
        for path, weight in value.named_parameters()
    }
    has_shards = any(map(torch_shards.is_sharded, weights.values()))
    own = {n: fingerprint(w) for n, w in weights.items() if has_shards and _is_trained_whole(w)}
    first, *others = pieces.from_all_ranks(own)
    if any(each.get(name, value) != value for each in others for name, value in first.items()):
        cell.outbox.notice(
            "Weights that are not sharded differ between the ranks, and only rank 0's come back. "
            "`fully_shard` combines the gradients only of the weights that it is given: call it "
            "on the whole model too, after its blocks, and with no ignored_params."
        )


def _is_trained_whole(weight: Any) -> bool:
    is_plain = type(weight) is torch.nn.Parameter and weight.layout == torch.strided
    return bool(is_plain and weight.requires_grad and not weight.is_meta)
