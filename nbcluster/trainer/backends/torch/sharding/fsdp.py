"""`fully_shard` in a cell: tied weights, and optimizers that are older than the shards."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.sharding.allocator import Allocator
from nbcluster.trainer.core.overrides import override


class Fsdp:
    def __init__(self, context: Context) -> None:
        self._context, self.allocator = context, Allocator()
        self._states: weakref.WeakSet[Any] = weakref.WeakSet()
        # Parameters that a shard has taken the place of.
        self._replaced: Any = WeakIdKeyDictionary()
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        # The memory that is gathered from, by its address. A weak reference to the sharded
        # parameter would make `Module.to` fail, which swaps it.
        self._padded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def install(self, package: Any) -> None:
        inner = package._fully_shard
        state = inner._fsdp_state.FSDPState
        override(state, "init", self._note)
        override(state, "_root_pre_forward", self._begin_forward)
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
        self.allocator.set(is_thrifty=state._device.type == "cpu")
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
        padded = self._padded.get(_address(weight._local_tensor))
        if padded is not None and padded.numel() == holder.padded_sharded_param_size.numel():
            holder._sharded_param_data = padded
        original(holder)
        if address := _address(holder._sharded_param_data):
            self._padded[address] = holder._sharded_param_data

    def _check(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self._checked:
            return
        if any(p in self._replaced for group in optimizer.param_groups for p in group["params"]):
            raise ClusterError(
                "This optimizer has parameters that `fully_shard` has since replaced, so its steps "
                "would not change the model. Make it after the model is sharded."
            )
        self._checked.add(optimizer)


def _address(tensor: Any) -> int:
    """0 if it has no memory of its own."""
    return int(tensor.data_ptr()) if type(tensor) is torch.Tensor else 0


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
