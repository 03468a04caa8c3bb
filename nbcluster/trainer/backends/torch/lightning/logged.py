"""What a training step gives to `self.log`: made the global batch's, and kept in checkpoints."""

import dataclasses
import sys
import zlib
from typing import Any

import torch

from nbcluster.trainer.backends.torch import weighting
from nbcluster.trainer.backends.torch.batches import Share
from nbcluster.trainer.backends.torch.gang import Gang

# They ride in the collective that weights the loss, which has one size on all ranks.
_MOST_VALUES = 16


class StepLogs:
    """Holds back a step's values until the ranks have compared them. A scheduler or a callback that
    reads one then decides the same on all ranks."""

    def __init__(self, gang: Gang, results: Any, share: Share) -> None:
        self._gang, self._results, self._share = gang, results, share
        self._held: list[tuple[Any, str, Any, int]] = []

    def hold(self, update: Any, key: str, value: Any, batch_size: int) -> None:
        meta = self._results[key].meta
        is_synced = meta.sync.rank_zero_only or (meta.sync.should and meta.is_sum_reduction)
        if torch.is_tensor(value) and not is_synced and len(self._held) < _MOST_VALUES:
            self._held.append((update, key, value.detach(), batch_size))
        else:
            update(key, value, batch_size)

    def finish(self, loss: Any) -> Any:
        """A collective. Returns the loss, weighted."""
        names = zlib.crc32(" ".join(key for _, key, _, _ in self._held).encode())
        own: list[Any] = [names]
        for _, key, value, batch_size in self._held:
            is_counted = self._share.rows and self._results[key].meta.on_epoch
            own += [value, batch_size if is_counted else self._share.rows]
        own += [0] * (1 + 2 * _MOST_VALUES - len(own))
        if loss is None:
            weighted, table = None, weighting.exchange(self._gang, [0, 0, 0, 0, *own])[:, 4:]
        else:
            weighted, table = weighting.weigh(self._gang, loss, self._share, others=own)
        is_same = (table[:, 0] == names).all()
        for column, (update, key, value, batch_size) in enumerate(self._held):
            meta, sizes = self._results[key].meta, table[:, 2 + 2 * column]
            merged = _merge(meta, table[:, 1 + 2 * column], sizes).to(value.device)
            if weighted is not None and meta.is_mean_reduction:
                merged = torch.where(value == loss.detach(), weighted.detach(), merged)
            merged = torch.where(is_same.to(value.device), merged, value).reshape(value.shape)
            size = torch.where(is_same, sizes.sum(), batch_size).to(value.device, torch.int64)
            dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
            update(key, merged.to(dtype), size)
        return weighted


def _merge(meta: Any, values: Any, rows: Any) -> Any:
    # An empty share repeats rank 0's rows.
    if meta.is_max_reduction or meta.is_min_reduction:
        return values.max() if meta.is_max_reduction else values.min()
    return (values * ((rows > 0) if meta.is_sum_reduction else rows / rows.sum())).sum()


def save(results: Any) -> dict[str, Any]:
    """The sums that become the epoch's values. Lightning's own checkpoints leave them out."""
    return {
        key: (
            {f.name: getattr(each.meta, f.name) for f in dataclasses.fields(each.meta)}
            | {"_sync": None},
            (each.meta.sync.should, each.meta.sync.rank_zero_only),
            {name: getattr(each, name) for name in (*each._defaults, "_forward_cache")},
        )
        for key, each in results.items()
        if each.is_tensor and not each.has_reset and each.meta.sync.group is None
    }


def load(results: Any, saved: dict[str, Any], trainer: Any) -> None:
    module = sys.modules[type(results).__module__]
    for key, (fields, (should, rank_zero_only), values) in saved.items():
        meta = module._Metadata(**fields)
        meta.sync = module._Sync(trainer.strategy.reduce, should, rank_zero_only)
        results[key] = metric = module._ResultMetric(meta, True)
        vars(metric).update(values, _update_count=1)
        metric.to(trainer.strategy.root_device)
