"""All ranks draw the same numbers, except while they work on their own share of a batch.

That is inside the forward pass of DDP or of a sharded model, and while a loader that is shared out
fetches. The numbers there follow from the rank and the shared generators' state. So they heed
`torch.manual_seed`, need no place in a checkpoint, and however many a rank draws, the ranks agree
again afterwards.
"""

import random
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, dataloader

from nbcluster.trainer.backends.torch.batches import SharedRows, sharing_of
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.positions import random_state, set_random_state
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.core.seeds import seed_python
from nbcluster.trainer.pytorch import parting


def install(context: Context) -> None:
    override(DistributedDataParallel, "_run_ddp_forward", partial(_forward, context))
    override(dataloader._BaseDataLoaderIter, "__init__", partial(_start_loading, context))
    override(dataloader._SingleProcessDataLoaderIter, "__init__", _fetch_apart)


def seed_everything(seed: int) -> None:
    seed_python(seed)
    torch.manual_seed(seed)


def generators(context: Context) -> list[Any]:
    return parting.generators(context.gang.device)


@torch.compiler.disable
def part(context: Context) -> list[tuple[Any, Any, int]]:
    if not context.running or context.gang.ranks == 1 or context.has_same_rows:
        return []
    return parting.part(context.gang.device, context.gang.rank)


def _forward(context: Context, original: Any, *args: Any, **kwargs: Any) -> Any:
    parted = part(context)
    try:
        return original(*args, **kwargs)
    finally:
        parting.rejoin(parted)


def _is_sharded(loader: Any) -> bool:
    if sharing := sharing_of(loader):
        return sharing.gang.ranks > 1
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    return any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in samplers)


def _start_loading(context: Context, original: Any, iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    iterator.own_numbers = None
    if _is_sharded(loader) and context.running:
        # The loader's processes take their seeds from this, adding their own number.
        iterator._base_seed = (iterator._base_seed + (context.gang.rank << 16)) % 2**63
        iterator.own_numbers = _OwnNumbers(iterator._base_seed)
        iterator.start["draws"] = iterator.own_numbers.has_drawn


class _OwnNumbers:
    """What a loader's own process would have, for a loader that has none."""

    def __init__(self, seed: int) -> None:
        self._states: Any = (
            torch.Generator("cpu").manual_seed(seed).get_state().numpy().tobytes(),
            random.Random(seed).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
        )
        self._first = self._digest()

    def has_drawn(self) -> bool:
        return self._digest() != self._first

    def _digest(self) -> int:
        of_torch, of_python, of_numpy = self._states
        return hash((of_torch, of_python, of_numpy[1].tobytes(), of_numpy[2]))

    def swap(self) -> None:
        others = random_state()
        set_random_state(self._states)
        self._states = others


def _fetch_apart(original: Any, iterator: Any, loader: Any) -> None:
    """Only the rows. A sampler or a stream draws from the numbers that the ranks share."""
    original(iterator, loader)
    if iterator.own_numbers is not None:
        fetcher = iterator._dataset_fetcher
        name = "collate_fn" if isinstance(sharing_of(loader), SharedRows) else "fetch"
        setattr(fetcher, name, partial(_fetch, iterator.own_numbers, getattr(fetcher, name)))


def _fetch(numbers: _OwnNumbers, fetch: Any, index: Any) -> Any:
    numbers.swap()
    try:
        return fetch(index)
    finally:
        numbers.swap()
