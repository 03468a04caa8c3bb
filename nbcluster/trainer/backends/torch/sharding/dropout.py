"""As under DistributedDataParallel, each rank's rows get their own dropout and noise."""

import weakref
from functools import partial
from types import MethodType
from typing import Any

import torch
import wrapt

from nbcluster.trainer.backends.torch import randomness
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.sharding.meshes import spans_the_gang
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.pytorch import parting


class OwnDropout:
    """Ranks that split a layer between them see the same rows, and so go on drawing alike."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # By module, during its forward pass.
        self._parted: dict[int, Any] = {}
        # By what the states under one root have in common.
        self._has_own_rows: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        wrapt.register_post_import_hook(self._in_torch, "torch.distributed.fsdp")
        for package in ("lightning.pytorch", "pytorch_lightning"):
            wrapt.register_post_import_hook(
                self._in_lightning, f"{package}.strategies.model_parallel"
            )

    def _in_torch(self, package: Any) -> None:
        state = package._fully_shard._fsdp_state.FSDPState
        override(state, "init", partial(_hook, torch.compiler.disable(self._leave)))
        # Activation checkpointing comes here again, with the generators as they were at first.
        override(state, "_pre_forward", self._enter)
        state._pre_forward = torch.compiler.disable(state._pre_forward)

    def _in_lightning(self, module: Any) -> None:
        for stage in ("training", "validation", "test", "predict"):
            override(module.ModelParallelStrategy, f"{stage}_step", self._step)

    def _enter(self, original: Any, state: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        result, tree = original(state, module, *args, **kwargs), state._state_ctx
        if tree not in self._has_own_rows:
            groups = (group for each in tree.all_states for group in each._fsdp_param_groups)
            self._has_own_rows[tree] = all(spans_the_gang(g.mesh_info.mesh) for g in groups)
        if self._has_own_rows[tree]:
            self._parted[id(module)] = randomness.part(self._context)
        return result

    def _leave(self, state: Any, module: Any, *_: Any) -> None:
        parting.rejoin(self._parted.pop(id(module), []))

    def _step(self, original: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
        has_own_rows = strategy._tensor_parallel_size == 1
        parted = randomness.part(self._context) if has_own_rows else []
        try:
            return original(strategy, *args, **kwargs)
        finally:
            parting.rejoin(parted)


def _hook(leave: Any, original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    """FSDP's own hook is skipped after an exception, which is how a recomputation ends."""
    original(state, *args, **kwargs)
    for module in state._modules:
        # Bound to the state, it counts as one of FSDP's, which a whole model leaves behind.
        module.register_forward_hook(MethodType(leave, state), always_call=True)
