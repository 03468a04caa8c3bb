"""Bringing a loader back to the batch at which a checkpoint left it."""

import random
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, dataloader

from nbcluster.trainer.backends.torch.batches import SharedBatches, sampler_of, sharing_of
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import override

_DEEPEST = 4


def install(context: Context) -> None:
    """Before `randomness`, which derives each rank's seed from the one noted here."""
    override(dataloader._BaseDataLoaderIter, "__init__", partial(_start, context))
    override(dataloader._BaseDataLoaderIter, "_reset", _reset)
    override(dataloader._BaseDataLoaderIter, "_next_index", partial(_next_index, context))


def _start(context: Context, original: Any, iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    iterator.sampler, iterator.is_new = sampler_of(loader), True
    iterator.start = context.starts[loader] = {}
    iterator.replay = context.replays.pop(loader, None)
    if iterator.replay:
        iterator._base_seed = iterator.replay["seed"]
    iterator.start["seed"] = iterator._base_seed


def _reset(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> None:
    original(iterator, *args, **kwargs)
    iterator.is_new = True


def _next_index(context: Context, original: Any, iterator: Any) -> Any:
    """A sampler draws its order when it is first asked."""
    if iterator.is_new:
        iterator.is_new, sampler = False, iterator.sampler
        generator: Any = getattr(sampler, "generator", None)
        attributes = getattr(sampler, "__dict__", {})
        has_generator = isinstance(generator, torch.Generator)
        replay, iterator.replay = iterator.replay, None
        if replay and "random" in replay:
            set_random_state(replay["random"])
            attributes.update(replay["counters"])
            if has_generator and replay["generator"]:
                generator.set_state(_tensor(replay["generator"]))
        iterator.start |= {
            "random": random_state(),
            "counters": {k: v for k, v in attributes.items() if "epoch" in k and type(v) is int},
            "generator": generator.get_state().numpy().tobytes() if has_generator else None,
        }
    return original(iterator)


def random_state() -> Any:
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.random.get_state()


def set_random_state(state: Any) -> None:
    torch.set_rng_state(_tensor(state[0]))
    random.setstate(state[1])
    np.random.set_state(state[2])


def _tensor(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Position:
    """Counts the batches of an epoch as a library takes them."""

    def __init__(self, context: Context, loaders: list[Any], taken: int = 0) -> None:
        self._context, self.taken = context, taken
        self._random = self._batch = None
        self.follow(loaders)

    def follow(self, loaders: list[Any]) -> None:
        inner = (getattr(loader, "base_dataloader", loader) for loader in loaders)
        self._loaders = [loader for loader in inner if isinstance(loader, DataLoader)]

    def parts(self) -> list[Any]:
        """What decides the later epochs' batches, for a checkpoint to hold."""
        return [[each.generator, sampler_of(each), each.dataset] for each in self._loaders]

    def before_fetch(self) -> None:
        """A library that reads ahead then makes the next batch, maybe with random numbers."""
        self._random = random_state()

    def after_fetch(self, batch: Any) -> None:
        self.taken, self._batch = self.taken + 1, batch

    def describe(self) -> dict[str, Any]:
        starts = [dict(self._context.starts.get(loader, {})) for loader in self._loaders]
        draws = [start.pop("draws", None) for start in starts]
        return {
            "taken": self.taken,
            "starts": starts,
            "random": self._random,
            "batch": _fingerprint(self._batch),
            "has_drawn": any(each and each() for each in draws),
        }

    def expect(self, saved: dict[str, Any]) -> None:
        """Before the loaders are iterated."""
        for loader, start in zip(self._loaders, saved["starts"], strict=False):
            self._context.replays[loader] = start
            # Persistent workers would keep their iterator.
            loader._iterator = None

    def wind(self, batches: Iterator[Any], saved: dict[str, Any], unwrap: Any = None) -> bool:
        """False if the last batch is not the one that was trained on. Batches are read again only
        to move the generators that they draw from, and only for so long."""
        sharing = sharing_of(self._loaders[0]) if len(self._loaders) == 1 else None
        must_read = saved["has_drawn"] or any(loader.num_workers for loader in self._loaders)
        deadline = time.monotonic() + self._context.cell.spec.limits.replay_seconds * must_read
        left, batch = saved["taken"], None
        while left:
            if left == 1:
                set_random_state(saved["random"])
            if (batch := next(batches, None)) is None:
                return False
            left -= 1
            if isinstance(sharing, SharedBatches) and time.monotonic() >= deadline:
                sharing.skipped = range(len(sharing.shares), saved["taken"] - 1)
                left, sharing = left - len(sharing.skipped), None
        self.taken, self._random = saved["taken"], saved["random"]
        self._batch = unwrap(batch) if unwrap else batch
        # With no processes of its own, it may have drawn from the generators that it shares.
        is_checked = must_read or self._context.gang.ranks > 1
        return not is_checked or _fingerprint(self._batch) == saved["batch"]


def _fingerprint(batch: Any) -> int:
    digest = xxhash.xxh3_64()
    for tensor in _tensors(batch, _DEEPEST):
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.intdigest()


def _tensors(value: Any, depth: int) -> Iterator[Any]:
    if torch.is_tensor(value):
        if value.layout is torch.strided and not value.is_nested:
            yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part, depth - 1)
