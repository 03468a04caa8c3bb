"""Making a Trainer's losses those of the global batch, in training and in evaluation."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from nbcluster.trainer.backends.torch import weighting
from nbcluster.trainer.backends.torch.batches import Share
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.huggingface import own_loaders
from nbcluster.trainer.core.overrides import overridden

_IGNORED = -100
_CROSS_ENTROPY = (
    "input",
    "target",
    "weight",
    "size_average",
    "ignore_index",
    "reduce",
    "reduction",
)


@contextlib.contextmanager
def counting_own_labels(trainer: Any) -> Iterator[None]:
    """Left to count those of all ranks, it also multiplies by their number the loss of a model that
    takes the count and does not use it."""
    args = trainer.args
    before, args.average_tokens_across_devices = args.average_tokens_across_devices, False
    try:
        yield
    finally:
        args.average_tokens_across_devices = before


def count_items(trainer: Any, batches: list[Any], shares: list[Share], device: Any) -> Any:
    """As `get_batch_samples` does, but without a batch that only fills in for an empty share."""
    real = [batch for batch, share in zip(batches, shares, strict=True) if share.rows]
    count = trainer._get_num_items_in_batch(real or batches, device)
    return count if real or count is None else count * 0


def evaluation_loop(
    context: Context, original: Any, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    if not context.running or context.gang.ranks == 1:
        return original(trainer, dataloader, *args, **kwargs)
    context.gang.meet("Trainer.evaluate or predict")

    def step(own_step: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (share := context.share):
            return own_step(model, inputs, *args, **kwargs)
        counts = [_labels_in(trainer, inputs, share)]
        noting = overridden(torch.nn.functional, "cross_entropy", partial(_note_count, counts))
        with counting_own_labels(trainer), noting:
            loss, *rest = own_step(model, inputs, *args, **kwargs)
        count = counts[:2][-1] if share.rows else 0
        if loss is not None and loss.numel() == 1:
            loss = weighting.weigh(context.gang, loss.detach(), share, items=count)[0]
        return loss, *rest

    with contextlib.ExitStack() as exits:
        exits.callback(setattr, context, "share", context.share)
        context.share = None
        exits.enter_context(overridden(trainer, "prediction_step", step))
        if own_loaders.is_whole(context, trainer.accelerator, dataloader):
            # Each rank evaluates all of the rows.
            exits.enter_context(overridden(trainer, "gather_function", lambda _, own: own))
        return original(trainer, dataloader, *args, **kwargs)


def _note_count(counts: list[Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    """With no gradients, there is no graph to tell what a loss is a mean of."""
    given = dict(zip(_CROSS_ENTROPY, args, strict=False)) | kwargs
    if given.get("reduction", "mean") == "mean" and not given["target"].is_floating_point():
        target, weight = given["target"], given.get("weight")
        counted = target != given.get("ignore_index", _IGNORED)
        counts.append((counted if weight is None else weight[target * counted] * counted).sum())
    return original(*args, **kwargs)


def _labels_in(trainer: Any, inputs: Any, share: Share) -> Any:
    """As the Trainer counts them."""
    labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
    if not torch.is_tensor(labels):
        return share.rows
    assert labels is not None
    if "shift_labels" in inputs:
        labels = inputs["shift_labels"]
    elif getattr(trainer, "_loss_shifts_labels", False):
        labels = labels[..., 1:]
    return labels.ne(_IGNORED).sum()
