"""PyTorch's part in checkpoints: what a model holds beside Keras's variables."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import torch

from nbcluster.trainer.backends.keras_torch.seam import Seam
from nbcluster.trainer.checkpoint.snapshot import Way
from nbcluster.trainer.host.checkpoint_state import HostState
from nbcluster.trainer.pytorch import parting

_STATEFUL = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


class CheckpointState(HostState):
    def __init__(self, seam: Seam) -> None:
        super().__init__(seam, seam.guests)
        self._context = seam

    def parts(self, holder: Any) -> list[tuple[str, object]]:
        """A `torch.optim` optimizer outside the model refers to its weights, and to no copies."""
        variables = holder.variables if isinstance(holder, keras.Layer) else []
        weights = [(f"weight {at}", variable._value) for at, variable in enumerate(variables)]
        return [*super().parts(holder), *(part for part in weights if part[1] is not None)]

    def save(self, holders: Mapping[Way, Any]) -> dict[str, Any]:
        held = {
            way: value.state_dict() if isinstance(value, _STATEFUL) else value.detach()
            for way, _, value in _held(holders)
        }
        on_gpu = [generator.get_state() for generator in self._gpu_generators()]
        return super().save(holders) | {"held": held, "gpu": on_gpu}

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        if not super().load(holders, saved, spared):
            return False
        for way, attributes, value in _held(holders):
            if (state := saved["held"].get(way)) is None:
                continue
            if isinstance(value, _STATEFUL):
                # It would keep the tensors, and a checkpoint may be loaded twice.
                value.load_state_dict(copy.deepcopy(state))
            elif value.shape == state.shape:
                value.data.copy_(state)
            else:
                attributes[way[-1]] = state.clone()
        for generator, state in zip(self._gpu_generators(), saved["gpu"], strict=False):
            generator.set_state(state)
        return True

    def _gpu_generators(self) -> list[Any]:
        return parting.generators(self._context.gang.device)[1:]


def _held(holders: Mapping[Way, Any]) -> Iterator[tuple[Way, dict[Any, Any], Any]]:
    """Buffers, tensors, and PyTorch's optimizers and schedulers, each with the dict it is in."""
    for way, holder in holders.items():
        layers = holder._flatten_layers() if isinstance(holder, keras.Layer) else []
        wrappers = (each for each in layers if isinstance(each, keras.layers.TorchModuleWrapper))
        modules = [*layers, *(inner for each in wrappers for inner in each.module.modules())]
        for index, module in enumerate(modules):
            for attributes in (vars(module), module._buffers):
                for name, value in list(attributes.items()):
                    if issubclass(type(value), (*_STATEFUL, torch.Tensor)):
                        yield (*way, index, name), attributes, value
