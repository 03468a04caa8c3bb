"""Sharing out a loader's batches, so that the ranks together take one process's steps.

The libraries' own samplers shuffle in another order than one process, and fill the last batch with
rows that then count twice. Here each rank runs the user's sampler and takes its part of each global
batch, however small. A rank that is left with nothing repeats rank 0's part, with no weight.
"""

import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch.gang import Gang


class Share(NamedTuple):
    """This rank's part of a global batch."""

    rows: int
    total: int
    # Whether all ranks have as many.
    is_even: bool


class Sharing:
    def __init__(self, gang: Gang, width: int) -> None:
        # How many of the loader's own batches make a global one.
        self.gang, self.width = gang, width
        # Of the batches that the loader has asked for since it was last iterated.
        self.shares: list[Share] = []
        # Those that were passed over unread, to reach a checkpoint.
        self.skipped = range(0)

    def take(self, parts: list[Any]) -> Any:
        """From each rank's part."""
        sizes = list(map(len, parts))
        own = parts[self.gang.rank]
        self.shares.append(Share(len(own), sum(sizes), len(set(sizes)) == 1))
        return own if len(own) else parts[0]

    def split(self, rows: list[Any]) -> list[Any]:
        ranks = self.gang.ranks
        size, larger = divmod(len(rows), ranks)
        bounds = [rank * size + min(rank, larger) for rank in range(ranks + 1)]
        return [rows[bounds[rank] : bounds[rank + 1]] for rank in range(ranks)]


class SharedBatches(Sharing):
    """In the place of a loader's batch sampler."""

    def __init__(self, gang: Gang, width: int, batches: Any) -> None:
        super().__init__(gang, width)
        self.batches = batches
        self._is_plain = type(batches) is BatchSampler
        self.drop_last = self._is_plain and batches.drop_last
        size = getattr(batches, "batch_size", None)
        self.batch_size = size and size * width

    @property
    def sampler(self) -> Any:
        return getattr(self.batches, "sampler", None)

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self.batches.sampler = sampler

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)

    def __len__(self) -> int:
        return (math.floor if self.drop_last else math.ceil)(len(self.batches) / self.width)

    def __iter__(self) -> Iterator[Any]:
        self.shares, self.skipped = [], range(0)
        is_in_order = self._is_plain and type(self.sampler) is SequentialSampler
        batches = iter(self.batches) if is_in_order else self._in_one_order()
        # Evaluation code counts on each rank but the last having a whole batch.
        deals_whole = (is_in_order or not self._is_plain) and self.width == self.gang.ranks
        while group := list(islice(batches, self.width)):
            if self.drop_last and len(group) < self.width:
                return
            whole = group + [[]] * (self.width - len(group))
            own = self.take(whole if deals_whole else self.split(list(chain(*group))))
            if len(self.shares) - 1 not in self.skipped:
                yield own

    def _in_one_order(self) -> Iterator[Any]:
        """Rank 0's, even if the cell has given each rank a seed of its own."""
        gang = self.gang
        generator = getattr(self.sampler, "generator", None) or torch.default_generator
        own = generator.get_state()
        is_apart = not gang.agrees("the start of a shuffled loader", zlib.crc32(own.numpy()))
        if is_apart:
            generator.set_state(torch.from_numpy(gang.sum_ranks(own.numpy() * (gang.rank == 0))))
        batches = iter(self.batches)
        first = list(islice(batches, 1))
        if is_apart and gang.rank:
            generator.set_state(own)
        if not gang.agrees("a loader's first batch", checksum(first)):
            raise ClusterError(
                "The loader's sampler gives the ranks different orders, so its batches cannot be "
                "shared out. Seed it alike on all ranks, or give the loader a DistributedSampler."
            )
        return chain(first, batches)


class SharedRows(Sharing):
    """In the place of the collate function of a stream, all of which every rank reads."""

    def __init__(self, gang: Gang, width: int, collate: Any) -> None:
        super().__init__(gang, width)
        self._collate = collate
        self.on_other_rows: Callable[[], None] = lambda: None

    def __call__(self, rows: list[Any]) -> Any:
        if not self.shares and not self.gang.agrees("a stream's first rows", checksum(rows)):
            self.on_other_rows()
        return self._collate(self.take(self.split(rows)))


def checksum(value: Any, so_far: int = 0) -> int:
    """Of the numbers and text in rows or indices. It is the same in any process."""
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            so_far = checksum(part, so_far)
        return so_far
    if torch.is_tensor(value) and value.layout is torch.strided and not value.is_nested:
        value = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), so_far)
    is_plain = isinstance(value, int | float | str | bytes | slice | range | np.generic)
    return zlib.crc32(repr(value).encode(), so_far) if is_plain else so_far


def is_distributed(loader: Any) -> bool:
    """Whether its user has shared it out."""
    batches = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    return any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def can_share(loader: Any) -> bool:
    if loader.batch_sampler is None or is_distributed(loader):
        return False
    # A stream's shares are known only in the process that reads it.
    return not (isinstance(loader.dataset, IterableDataset) and loader.num_workers)


def shared(loader: Any, gang: Gang, width: int) -> Any:
    """A copy of the loader that gives this rank its shares."""
    result = copy.copy(loader)
    # A loader refuses new values for these attributes.
    attributes = vars(result)
    if isinstance(loader.dataset, IterableDataset):
        attributes["batch_size"] = size = loader.batch_size * width
        attributes["batch_sampler"] = BatchSampler(loader.sampler, size, loader.drop_last)
        attributes["collate_fn"] = SharedRows(gang, width, loader.collate_fn)
    else:
        batches = loader.batch_sampler
        own = copy.copy(batches) if type(batches) is BatchSampler else batches
        attributes["batch_sampler"] = SharedBatches(gang, width, own)
    attributes |= {"_iterator": None, "unshared": loader}
    return result


def sharing_of(loader: Any) -> Sharing | None:
    batches = getattr(loader, "batch_sampler", None)
    found = (batches, getattr(batches, "batch_sampler", None), getattr(loader, "collate_fn", None))
    return next((each for each in found if isinstance(each, Sharing)), None)


def sampler_of(loader: Any) -> Any:
    """The one that decides the order, under whatever batches it."""
    found = loader.batch_sampler if loader.batch_sampler is not None else loader.sampler
    for name in ("batch_sampler", "batches", "sampler"):
        if (inner := getattr(found, name, None)) is not None:
            found = inner
    return found
