"""PyTorch's part in checkpoints: what a model holds beside Keras's variables."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import torch

from nbcluster.trainer.backends.keras_torch.seam import Seam
from nbcluster.trainer.checkpoint.snapshot import Scalars, Way, is_the_users_class
from nbcluster.trainer.host.checkpoint_state import HostState
from nbcluster.trainer.keras.separability import is_default
from nbcluster.trainer.pytorch import parting

_STATEFUL = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_MOST_ITEMS, _DEEPEST = 1000, 3


class CheckpointState(HostState):
    def __init__(self, seam: Seam) -> None:
        super().__init__(seam, seam.guests)
        self._context = seam

    def parts(self, holder: Any) -> list[tuple[str, object]]:
        """A `torch.optim` optimizer outside the model refers to its weights, and to no copies."""
        variables = holder.variables if isinstance(holder, keras.Layer) else []
        weights = [(f"weight {at}", variable._value) for at, variable in enumerate(variables)]
        # `fit` sets the mode.
        scalars = [
            (f"layer {at}", Scalars(module, without=["training"]))
            for at, module in enumerate(_modules(holder))
            if module is not holder and is_the_users_class(type(module))
        ]
        return [*super().parts(holder), *(x for x in weights if x[1] is not None), *scalars]

    def save(self, holders: Mapping[Way, Any]) -> dict[str, Any]:
        tensors = {
            (*way, name): value.detach()
            for way, module in _modules_in(holders)
            for name, value in (vars(module) | module._buffers).items()
            if issubclass(type(value), torch.Tensor)
        }
        tensors |= {way: x.grad.detach() for way, x in _trained(holders) if x.grad is not None}
        return super().save(holders) | {
            "held": tensors | {way: each.state_dict() for way, each in _stateful(holders)},
            "on_gpu": [way for way, tensor in tensors.items() if tensor.is_cuda],
            "gpu": [generator.get_state() for generator in self._gpu_generators()],
        }

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        if not super().load(holders, saved, spared):
            return False
        held, modules = saved["held"], dict(_modules_in(holders))
        on_gpu = set(saved.get("on_gpu", ()))
        for way, state in held.items():
            if torch.is_tensor(state) and (module := modules.get(way[:-1])) is not None:
                _put(module, way[-1], state, self._context.gang.device if way in on_gpu else "cpu")
        # All are copied, since a checkpoint may be loaded twice.
        for way, each in _stateful(holders):
            if way in held:
                each.load_state_dict(copy.deepcopy(held[way]))
        for way, weight in _trained(holders):
            weight.grad = held[way].to(weight.device, copy=True) if way in held else None
        for generator, state in zip(self._gpu_generators(), saved["gpu"], strict=False):
            generator.set_state(state)
        return True

    def _gpu_generators(self) -> list[Any]:
        return parting.generators(self._context.gang.device)[1:]


def _put(module: Any, name: str, state: Any, device: Any) -> None:
    """Until the first step, the attribute may be missing, None or a number."""
    attributes = module._buffers if name in module._buffers else vars(module)
    now: Any = attributes.get(name)
    if torch.is_tensor(now) and (now.shape, now.dtype) == (state.shape, state.dtype):
        now.data.copy_(state)
    else:
        attributes[name] = state.to(device, copy=True)


def _modules(holder: Any) -> list[Any]:
    layers = holder._flatten_layers() if isinstance(holder, keras.Layer) else []
    wrappers = (each for each in layers if isinstance(each, keras.layers.TorchModuleWrapper))
    return [*layers, *(inner for each in wrappers for inner in each.module.modules())]


def _modules_in(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, Any]]:
    for way, holder in holders.items():
        yield from (((*way, at), module) for at, module in enumerate(_modules(holder)))


def _stateful(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, Any]]:
    """PyTorch's optimizers, schedulers and scalers, also in a layer's lists and dicts."""

    def within(way: Way, value: Any, depth: int) -> Iterator[tuple[Way, Any]]:
        kind = type(value)
        if issubclass(kind, _STATEFUL):
            yield way, value
        elif depth and issubclass(kind, dict | list | tuple) and len(value) <= _MOST_ITEMS:
            for at, item in enumerate(value):
                key = item if issubclass(kind, dict) else at
                yield from within((*way, key if type(key) is str else at), value[key], depth - 1)

    for way, module in _modules_in(holders):
        yield from within(way, vars(module), _DEEPEST + 1)


def _trained(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, Any]]:
    """The weights whose gradients may add up over steps. Keras's own step begins with none."""
    for way, holder in holders.items():
        is_stock = getattr(holder, "compiled", False) and is_default(holder, "train_step")
        if isinstance(holder, keras.Layer) and not is_stock:
            for at, weight in enumerate(holder.weights):
                if weight._value is not None:
                    yield (*way, "gradient", at), weight._value
