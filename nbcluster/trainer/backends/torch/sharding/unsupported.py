"""Saying so where a library's own option for FSDP does not shard on CPUs."""

import inspect
import os
from functools import partial
from typing import Any

import wrapt

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.core.overrides import override

ASKS_FOR_FSDP = "ACCELERATE_USE_FSDP"


def install(context: Context) -> None:
    def in_torch(package: Any) -> None:
        override(package.FullyShardedDataParallel, "__init__", partial(_flat_fsdp, context))

    def in_accelerate(module: Any) -> None:
        override(module.Accelerator, "__init__", partial(_accelerator, context))

    def in_lightning(module: Any) -> None:
        override(module._AcceleratorConnector, "_check_strategy_and_fallback", _strategy)

    wrapt.register_post_import_hook(in_torch, "torch.distributed.fsdp")
    wrapt.register_post_import_hook(in_accelerate, "accelerate.accelerator")
    for package in ("lightning.pytorch", "pytorch_lightning"):
        wrapt.register_post_import_hook(
            in_lightning, f"{package}.trainer.connectors.accelerator_connector"
        )


def _flat_fsdp(context: Context, original: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except RuntimeError as error:
        if "non-CPU accelerator" not in str(error):
            raise
        raise ClusterError(
            "FullyShardedDataParallel needs GPUs, and these workers have none. Its successor runs "
            "on CPUs: `torch.distributed.fsdp.fully_shard(model)`."
        ) from None
    if context.running:
        context.has_flat_shards = True


def _accelerator(
    context: Context, original: Any, accelerator: Any, *args: Any, **kwargs: Any
) -> None:
    given = inspect.signature(original).bind(accelerator, *args, **kwargs).arguments
    before = os.environ.get(ASKS_FOR_FSDP, "")
    original(accelerator, *args, **kwargs)
    is_asked = given.get("fsdp_plugin") is not None or before.lower() == "true"
    if context.running and is_asked and accelerator.device.type == "cpu":
        context.cell.outbox.notice(
            "Trainer and Accelerate apply their FSDP options only on GPUs, so each rank holds the "
            "whole model. To shard it on CPUs, use `fully_shard` in a loop of your own, or give "
            "`from_pretrained` a distributed_config with an fsdp_size."
        )


def _strategy(original: Any, connector: Any) -> None:
    try:
        original(connector)
    except ValueError as error:
        if "requires a GPU accelerator" not in str(error):
            raise
        raise ClusterError(
            "Lightning's FSDPStrategy needs GPUs, and these workers have none. On CPUs, use "
            "ModelParallelStrategy, and call `fully_shard` in `configure_model`."
        ) from None
