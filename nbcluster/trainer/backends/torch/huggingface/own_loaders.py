"""Loaders that a subclass of the Trainer makes, and does not give to Accelerate."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from nbcluster.trainer.backends.torch import batches, positions
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.huggingface.accelerator import (
    is_data_parallel,
    shared_loader,
)


def is_whole(context: Context, accelerator: Any, loader: Any) -> bool:
    """Whether it would give every rank all of the rows. It is a collective."""
    is_settled = hasattr(loader, "base_dataloader") or batches.is_distributed(loader)
    if is_settled or not is_data_parallel(accelerator):
        return False
    has_rows = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    can_share = has_rows and batches.can_share(loader)
    if can_share and context.gang.agrees("a loader's first rows", _first_rows(loader)):
        return True
    if context.gang.ranks > 1:
        context.cell.outbox.notice(
            "The Trainer's loader has not been through accelerator.prepare, and is used as it is, "
            "as under torchrun. Unless it gives each rank rows of its own, they count once for "
            "each rank: return self.accelerator.prepare(loader)."
        )
    return False


def _first_rows(loader: Any) -> int:
    """They differ if the cell has split the data by rank, as does a sampler's own rank."""
    state, dataset = positions.random_state(), loader.dataset
    try:
        size = len(dataset) if hasattr(dataset, "__len__") else None
        first = dataset[0] if size else None
    except (KeyError, TypeError):
        # Its sampler gives other keys than numbers.
        first = None
    finally:
        positions.set_random_state(state)
    samplers = (loader.batch_sampler, batches.sampler_of(loader))
    return batches.checksum([size, first, [getattr(each, "rank", None) for each in samplers]])


def for_training(context: Context, accelerator: Any, loader: Any) -> Any:
    if not is_whole(context, accelerator, loader):
        return loader
    prepared = shared_loader(context, accelerator, loader)
    # One process would not tell it of the epoch either.
    prepared.set_epoch = lambda epoch: None
    return prepared
