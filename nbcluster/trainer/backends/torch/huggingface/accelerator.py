"""Accelerate in a cell: it finds the gang, and its loaders and gradients are one process's."""

import inspect
import os
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, data_loader, launchers
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import PrecisionType, patch_environment, recursively_apply, send_to_device
from torch.utils.data import IterableDataset, RandomSampler

from nbcluster.shipping.kinds.torch import added_by_accelerate, unwrapped
from nbcluster.trainer.backends.torch import batches, steering, weighting
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import override

# Those that give each rank rows of its own, and average the gradients.
_DATA_PARALLEL = ("MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")
_OTHER_ROWS = (
    "The ranks read different rows from a stream, and each takes only its part of what it reads, "
    "so rows may be dropped or repeated. Give all ranks the whole stream, with the same seed."
)


def install(context: Context, module: ModuleType) -> None:
    override(PartialState, "__init__", partial(_find_gang, context))
    override(Accelerator, "__init__", partial(_start, context))
    override(Accelerator, "prepare_model", _prepare_model)
    override(Accelerator, "prepare_data_loader", partial(_prepare_loader, context))
    override(Accelerator, "prepare_scheduler", partial(_prepare_scheduler, context))
    override(Accelerator, "backward", partial(_backward, context))
    override(Accelerator, "gather", partial(_gather, context))
    override(data_loader.DataLoaderShard, "__iter__", partial(_iterate, context))
    override(launchers, "notebook_launcher", partial(_launch, context))
    vars(module)["notebook_launcher"] = launchers.notebook_launcher


def _launch(context: Context, original: Any, *args: Any, **kwargs: Any) -> None:
    """The processes that it would start are the run's ranks."""
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given, ranks = bound.arguments, context.gang.ranks
    precision = PrecisionType(given["mixed_precision"].lower()).value
    asked = (given["num_processes"] or ranks) * given["num_nodes"]
    if asked != ranks:
        context.cell.outbox.notice(
            f"notebook_launcher was asked for {asked} process{'es' * (asked > 1)}, but each of "
            f"the run's ranks calls the function, and there are {ranks}."
        )
    # As in a new process. It gives the precision only to those that it starts.
    context.has_accelerator = False
    with patch_environment(**{"accelerate_mixed_precision": precision} if asked > 1 else {}):
        given["function"](*given["args"])


def _find_gang(context: Context, original: Any, state: Any, cpu: bool = False, **more: Any) -> None:
    """Unless it is told to use CPUs, it takes a gang with no GPUs for a single process. And unless
    the variable is set, it picks a number of threads as though this were the only worker."""
    if PartialState._shared_state or not context.running:
        original(state, cpu, **more)
        return
    is_unset = "OMP_NUM_THREADS" not in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    try:
        original(state, cpu or context.gang.device.type == "cpu", **more)
    finally:
        if is_unset:
            del os.environ["OMP_NUM_THREADS"]


def _start(context: Context, original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    """An earlier cell's settings last until now, for the values that it left on the workers."""
    if context.running and not context.has_accelerator:
        context.has_accelerator = True
        AcceleratorState._reset_state()
        GradientState._reset_state()
    original(accelerator, *args, **kwargs)


def _prepare_model(original: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """One that was prepared for evaluation would pass for prepared, and be left unwrapped."""
    is_bare = unwrapped(model) is model and not any(hasattr(m, "reducer") for m in model.modules())
    if is_bare and accelerator.distributed_type in ("MULTI_CPU", "MULTI_GPU"):
        for name in added_by_accelerate(vars(model)):
            delattr(model, name)
    return original(accelerator, model, *args, **kwargs)


def is_data_parallel(accelerator: Any) -> bool:
    layout = accelerator.parallelism_config
    is_mixed = layout is not None and layout.non_data_parallel_size > 1
    return accelerator.distributed_type in _DATA_PARALLEL and not is_mixed


def _prepare_loader(
    context: Context,
    original: Any,
    accelerator: Any,
    loader: Any,
    device_placement: bool | None = None,
    slice_fn_for_dispatch: Any = None,
) -> Any:
    if getattr(loader, "_is_accelerate_prepared", False) or not context.running:
        return original(accelerator, loader, device_placement, slice_fn_for_dispatch)
    settings, gang = accelerator.dataloader_config, context.gang
    if batches.is_distributed(loader) and not settings.use_stateful_dataloader:
        # Accelerate would split each rank's part again.
        prepared = _prepared(accelerator, loader, loader, device_placement)
        # Or `gather_for_metrics` would cut the last batch as though there were one rank.
        prepared._drop_last = True
        return prepared
    is_own_way = (
        settings.dispatch_batches
        or settings.use_stateful_dataloader
        or not settings.even_batches
        or type(loader.batch_sampler).__name__ == "BatchRebalanceSampler"
    )
    if is_own_way or not (is_data_parallel(accelerator) and batches.can_share(loader)):
        if gang.ranks > 1:
            context.cell.outbox.notice(
                "Accelerate shares out a loader in its own way, as under torchrun. A last batch "
                "that does not divide may be filled with repeated rows, and each rank's loss "
                "counts the same, so the result can differ from one process's."
            )
        return original(accelerator, loader, device_placement, slice_fn_for_dispatch)

    prepared = shared_loader(context, accelerator, loader, device_placement)
    if not isinstance(loader.dataset, IterableDataset):
        _as_in_one_process(prepared.batch_sampler, settings)
    return prepared


def shared_loader(
    context: Context, accelerator: Any, loader: Any, device_placement: bool | None = None
) -> Any:
    width = context.gang.ranks
    if context.is_making_train_loader:
        width = steering.width_for(context, loader.batch_size)
    own = batches.shared(loader, context.gang, 1 if accelerator.split_batches else width)
    if isinstance(rows := own.collate_fn, batches.SharedRows):
        rows.on_other_rows = lambda: context.cell.outbox.notice(_OTHER_ROWS)
    return _prepared(accelerator, loader, own, device_placement)


def _prepared(accelerator: Any, loader: Any, own: Any, device_placement: bool | None) -> Any:
    places = accelerator.device_placement if device_placement is None else device_placement
    prepared = data_loader.DataLoaderShard(
        loader.dataset,
        device=accelerator.device if places else None,
        _drop_last=loader.drop_last,
        _non_blocking=accelerator.non_blocking,
    )
    prepared.base_dataloader, prepared.unprepared = own, loader
    prepared._is_accelerate_prepared = True
    accelerator._dataloaders.append(prepared)
    return prepared


def _as_in_one_process(shared: Any, settings: Any) -> None:
    sampler = shared.sampler
    if isinstance(sampler, RandomSampler) and settings.use_seedable_sampler:
        shared.sampler = data_loader.SeedableRandomSampler(
            data_source=sampler.data_source,
            replacement=sampler.replacement,
            num_samples=sampler._num_samples,
            generator=sampler.generator,
            data_seed=settings.data_seed,
        )
    elif type(sampler).__name__ == "LengthGroupedSampler":
        # It sorts the rows of many batches at a time.
        shared.sampler = type(sampler)(
            sampler.batch_size * shared.width, lengths=sampler.lengths, generator=sampler.generator
        )


def _iterate(context: Context, original: Any, loader: Any) -> Iterator[Any]:
    if not (sharing := batches.sharing_of(loader)):
        yield from original(loader)
        return
    sharing.shares, outer = [], context.share
    fetched: list[batches.Share] = []
    index = getattr(loader.batch_sampler, "skip_batches", 0) + loader.skip_batches
    try:
        for batch in original(loader):
            index = sharing.skipped.stop if index in sharing.skipped else index
            context.share, context.fetched = sharing.shares[index], fetched
            fetched.append(context.share)
            index += 1
            yield batch
    finally:
        context.share = outer


def _prepare_scheduler(context: Context, original: Any, accelerator: Any, scheduler: Any) -> Any:
    prepared = original(accelerator, scheduler)
    ranks = accelerator.num_processes
    if (
        context.running
        and ranks > 1
        and prepared.step_with_optimizer
        and not prepared.split_batches
    ):
        context.cell.outbox.notice(
            f"As under torchrun, a scheduler that Accelerate has prepared takes {ranks} steps at "
            "each call, one for each rank. That suits a length that was computed from the loader "
            "before `prepare`. With any other, leave the scheduler out of `prepare`."
        )
    return prepared


def _backward(context: Context, original: Any, accelerator: Any, loss: Any, **kwargs: Any) -> Any:
    if context.running and context.gang.ranks > 1 and not context.is_in_trainer:
        share, fetched = context.share, context.fetched
        if len(fetched) > 1 and not (share and all(each.is_even for each in fetched)):
            context.cell.outbox.notice(
                "The loop fetches several batches before it calls backward, so a loss cannot be "
                "matched with its batch. Where the ranks have different numbers of rows or "
                "labels, the result can differ from one process's."
            )
        fetched.clear()
        if share and loss.numel() == 1:
            loss = weighting.weigh(context.gang, loss, share)[0]
    return original(accelerator, loss, **kwargs)


def _gather(context: Context, original: Any, accelerator: Any, data: Any) -> Any:
    """Accelerate's own needs as many rows on every rank."""
    if not context.running or not (share := context.share) or share.is_even:
        return original(accelerator, data)

    def gather(tensor: Any) -> Any:
        parts: list[Any] = [None] * context.gang.ranks
        own = torch.atleast_1d(tensor.detach()).to("cpu", copy=True) if share.rows else None
        dist.all_gather_object(parts, own)
        return send_to_device(
            torch.cat([each for each in parts if each is not None]), tensor.device
        )

    return recursively_apply(gather, data, error_on_other_type=True)
