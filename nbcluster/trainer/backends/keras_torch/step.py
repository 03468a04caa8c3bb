"""A rank's `Step` in PyTorch, which runs eagerly and so can sum a value whenever it is needed."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from nbcluster.trainer.backends.keras_torch.bucket import Bucket
from nbcluster.trainer.backends.keras_torch.gang import Gang
from nbcluster.trainer.keras.splitting import step
from nbcluster.trainer.keras.splitting.plan import Plan, Rule, Share


class Step(step.Step):
    gang: Gang

    def __init__(
        self, gang: Gang, plan: Plan, share: Share, observer: step.Observer | None = None
    ) -> None:
        super().__init__(gang, plan, observer)
        self.share = share
        # Keras's own step does nothing with gradients but `apply` them, so their sum can wait.
        self.defers_gradients = False
        self.is_in_backward = False
        # What travels with the next `flush`.
        self.bucket = Bucket()
        # What has come from a metric's `result`, and so is already the whole batch's.
        self.results: dict[int, Any] = {}
        self.network_seconds = 0.0
        # How often an optimizer has been applied.
        self.updates = 0

    def factor(self, rule: Rule) -> float:
        _, rows, total, copies = self.share
        if copies > 1 or rule is Rule.SUM:
            return float(1 / copies)
        return float(rows / total * (self.gang.replicas if rule is Rule.SCALED_MEAN else 1))

    def weighted(self, value: Any, rule: Rule) -> Any:
        return value * self.factor(rule)

    def convert(self, value: Any, given: Rule, wanted: Rule) -> Any:
        return value if given is wanted else value * (self.factor(given) / self.factor(wanted))

    def values_of(self, variables: Sequence[Any]) -> list[Any]:
        return [variable._value.detach().clone() for variable in variables]

    def rank_of(self, leaf: Any) -> int | None:
        return leaf.ndim if isinstance(leaf, torch.Tensor) else None

    def buffer(self, parts: Sequence[Any], dtype: Any) -> Any:
        return self.gang.buffer(parts, dtype)

    def add_up(self, buffer: Any) -> Any:
        began = time.perf_counter()
        total = self.gang.sum(buffer, "step")
        self.network_seconds += time.perf_counter() - began
        return total

    @torch.compiler.disable
    def send(self, bucket: Bucket) -> None:
        with torch.no_grad():
            sums = bucket.exchange(self.buffer, self.add_up)
            for load, values in zip(bucket.loads, sums, strict=True):
                load.arrive(values)

    def sum_now(self, values: Sequence[Any]) -> list[Any]:
        bucket, sums = Bucket(), list[Any]()
        bucket.add(values, 1, sums.extend)
        self.send(bucket)
        return sums

    def flush(self) -> None:
        """Send all that waits, with this rank's changes to the metrics."""
        metrics, self.metrics = self.metrics, {}
        variables, earlier = [], []
        for metric, values in metrics.values():
            if values is not None:
                variables += (own := [variable._value for variable in metric.variables])
                # A metric may build its variables, as zeros, in its first update.
                earlier += [*values, *map(torch.zeros_like, own[len(values) :])]
        if variables:
            changes = [now.detach() - then for now, then in zip(variables, earlier, strict=True)]
            self.bucket.add(changes, self.factor(Rule.SUM), partial(_add, variables, earlier))
        bucket, self.bucket = self.bucket, Bucket()
        if bucket.loads:
            self.send(bucket)

    def gather(self, values: Sequence[Any]) -> list[Any]:
        if self.share.copies > 1:
            return list(values)
        rank, table = self.gang.rank, torch.zeros(self.gang.ranks, len(values), dtype=torch.int64)
        table[rank] = torch.tensor([len(value) for value in values])
        (table,) = self.sum_now([table])
        starts, totals = table[:rank].sum(0).tolist(), table.sum(0).tolist()
        placed = []
        for value, start, total in zip(values, starts, totals, strict=True):
            placed.append(value.new_zeros((total, *value.shape[1:])))
            placed[-1][start : start + len(value)] = value.detach()
        wholes = self.sum_now(placed)
        # It makes up for the factor that gradients get later.
        scale = partial(self.convert, given=Rule.SUM, wanted=self.plan.default)
        return [
            _with_own_rows(*each, scale) if each[0].requires_grad else each[1]
            for each in zip(values, wholes, starts, strict=True)
        ]


def _add(variables: list[Any], earlier: list[Any], changes: list[Any]) -> None:
    for variable, before, change in zip(variables, earlier, changes, strict=True):
        torch.add(before, change, out=variable)


def _with_own_rows(own: Any, whole: Any, start: int, scale: Callable[[Any], Any]) -> Any:
    own = own.clone()
    if own.requires_grad:
        own.register_hook(scale)
    return torch.cat([whole[:start], own, whole[start + len(own) :]])
