"""`fully_shard` in a cell: its random numbers, and optimizers that are older than the shards."""

import weakref
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch import randomness
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.sharding.allocator import Allocator
from nbcluster.trainer.backends.torch.sharding.meshes import spans_the_gang
from nbcluster.trainer.core.overrides import override


class Fsdp:
    def __init__(self, context: Context) -> None:
        self._context, self.allocator = context, Allocator()
        self._states: weakref.WeakSet[Any] = weakref.WeakSet()
        # Parameters that a shard has taken the place of.
        self._replaced: Any = WeakIdKeyDictionary()
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        # By sharded parameter, the memory that is gathered from.
        self._padded: Any = WeakIdKeyDictionary()
        self._parted: dict[int, Any] = {}

    def install(self, package: Any) -> None:
        inner = package._fully_shard
        state = inner._fsdp_state.FSDPState
        override(state, "init", self._note)
        override(state, "_root_pre_forward", self._begin_forward)
        override(state, "_post_forward", self._end_forward)
        state._post_forward = torch.compiler.disable(state._post_forward)
        override(inner._fsdp_param.FSDPParam, "_init_sharded_param", self._shard)
        override(inner._fsdp_param.FSDPParam, "reset_sharded_param", self._pad_once)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._check))

    def reshard(self) -> None:
        """After a forward pass with no backward one, a module still has whole parameters."""
        for state in list(self._states):
            for group in state._fsdp_param_groups:
                group.reshard()

    def _note(self, original: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        original(state, *args, **kwargs)
        self._states.add(state)
        self.allocator.set(is_thrifty=state._device.type == "cpu")

    def _begin_forward(self, original: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        """As under DistributedDataParallel, each rank's rows get their own dropout."""
        self.allocator.set(is_thrifty=state._device.type == "cpu")
        is_outermost = state._state_ctx.iter_forward_root is None
        result = original(state, *args, **kwargs)
        groups = (g for each in state._state_ctx.all_states for g in each._fsdp_param_groups)
        # Ranks that split a layer between them see the same rows, and must draw alike.
        if is_outermost and all(spans_the_gang(group.mesh_info.mesh) for group in groups):
            self._parted[id(state)] = randomness.part(self._context)
        return result

    def _end_forward(self, original: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        if parted := self._parted.pop(id(state), None):
            randomness.rejoin(parted)
        return original(state, *args, **kwargs)

    def _shard(self, original: Any, holder: Any, whole: Any, *args: Any, **kwargs: Any) -> None:
        """An optimizer comes back with its model, and goes on when a later cell shards that."""
        original(holder, whole, *args, **kwargs)
        self._replaced[whole] = True
        self._checked.clear()
        inputs = self._context.cell.checkpoints.inputs if self._context.running else {}
        for value in inputs.values():
            if issubclass(type(value), torch.optim.Optimizer):
                _exchange(value, whole, holder.sharded_param)

    def _pad_once(self, original: Any, holder: Any) -> None:
        """Weights that are tied after sharding, as transformers ties its embeddings, have two
        holders. Each would pad a short shard anew, and the first then never see an update."""
        weight = getattr(holder._module_info.module, holder._module_info.param_name)
        padded = self._padded.get(weight)
        if type(padded) is torch.Tensor and padded.data_ptr() == weight._local_tensor.data_ptr():
            holder._sharded_param_data = padded
        original(holder)
        self._padded[weight] = holder._sharded_param_data

    def _check(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self._checked:
            return
        if any(p in self._replaced for group in optimizer.param_groups for p in group["params"]):
            raise ClusterError(
                "This optimizer has parameters that `fully_shard` has since replaced, so its steps "
                "would not change the model. Make it after the model is sharded."
            )
        self._checked.add(optimizer)


def _exchange(optimizer: Any, whole: Any, shard: Any) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [shard if each is whole else each for each in group["params"]]
    if whole in optimizer.state:
        optimizer.state[shard] = {
            name: own_part(value, shard)
            if torch.is_tensor(value) and value.shape == whole.shape
            else value
            for name, value in optimizer.state.pop(whole).items()
        }


def own_part(whole: Any, like: Any) -> Any:
    """Of a tensor that every rank has, so with no communication."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def draw_whole(package: Any) -> None:
    """On CPUs each rank would draw from its own generator, and ours are in step, so all shards of
    a weight would begin equal. This way they begin as the rows of one process's weight."""

    def draw(name: str, original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if tensor.device.type != "cpu":
            return original(tensor, *args, **kwargs)
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return tensor.copy_(own_part(getattr(whole, name)(*args, **kwargs), tensor))

    for name in ("normal_", "uniform_", "bernoulli_", "random_", "exponential_"):
        override(package.DTensor, name, partial(draw, name))
