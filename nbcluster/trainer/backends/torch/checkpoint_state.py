"""PyTorch's part in checkpoints: modules, optimizers, tensors and random generators."""

import inspect
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Sampler, dataloader

from nbcluster.shipping import kinds
from nbcluster.shipping.kinds import torch_shards
from nbcluster.shipping.kinds.torch import is_writer, unwrapped
from nbcluster.shipping.unpacking import refill
from nbcluster.trainer.backends.torch import frozen, libraries, parallel, randomness
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.sharding import checkpoints as sharded
from nbcluster.trainer.checkpoint.snapshot import OtherWeightsError, Outline, Role, Way
from nbcluster.trainer.core.controls import found_in
from nbcluster.trainer.event_writers import EventWriters

_BY_CONTENTS = (
    Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.amp.GradScaler,
    torch.Generator,
)
_INERT = (dataloader._BaseDataLoaderIter, torch.distributed.ProcessGroup)
# A larger tensor is probably data, and is saved only if it is seen to change.
_LARGEST_HELD = 2**16
_SCALARS = (type(None), bool, int, float, str)


class CheckpointState:
    def __init__(self, context: Context, summaries: EventWriters) -> None:
        self._context, self._summaries = context, summaries
        # Each wrapper's order of gradients, which costs their memory to find.
        self._orders: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()

    def role(self, value: Any) -> Role | None:
        kind: Any = type(value)
        if role := libraries.role(kind):
            return role
        if issubclass(kind, (Module, *_BY_CONTENTS)):
            return "holder"
        if issubclass(kind, torch.Tensor):
            is_held = is_lazy(value) or value.requires_grad or value.numel() <= _LARGEST_HELD
            is_held = is_held or torch_shards.is_sharded(value)
            return "holder" if is_held and value.is_leaf else None
        if issubclass(kind, (DataLoader, Sampler)):
            if (
                getattr(value, "persistent_workers", False)
                and self._context.cell.controls.is_catching_up
            ):
                self._context.cell.outbox.notice(
                    "A checkpoint cannot hold the random state of a DataLoader with "
                    "persistent_workers=True, so random draws will differ from an undisturbed "
                    "run's."
                )
            return "scope"
        if is_writer(kind):
            return "scalars"
        return "inert" if issubclass(kind, _INERT) or torch_shards.is_mesh(value) else None

    def parts(self, holder: Any) -> Iterator[tuple[str, object]]:
        if isinstance(holder, Module):
            self._context.frozen.note(holder)
            yield from holder.named_modules()
            for name, tensor in _tensors(holder).items():
                # A metric of torchmetrics replaces its tensors, which nothing else refers to.
                if "_defaults" not in vars(holder.get_submodule(name.rpartition(".")[0])):
                    yield name, tensor
        elif isinstance(holder, Optimizer):
            yield from ((str(index), weight) for index, weight in enumerate(_weights(holder)))

    def models_in(self, state: object) -> list[object]:
        return list({id(m): m for m in map(unwrapped, found_in(state, Module))}.values())

    def outline(self, holder: Any) -> Outline | None:
        if isinstance(holder, Optimizer):
            first = holder.param_groups[0]
            numbers = {k: v for k, v in first.items() if type(v) is float and not k.endswith("lr")}
            return Outline(
                parts=[f"the optimizer {type(holder).__name__}"], settings=numbers, options={}
            )
        if isinstance(holder, torch.optim.lr_scheduler.LRScheduler):
            return Outline(parts=[_schedule_line(holder)], settings={}, options={})
        if not isinstance(holder, Module) or any(map(is_lazy, holder.parameters())):
            return None
        modules = list(_own_modules(unwrapped(holder)))
        rates = {f"{n}.p": m.p for n, m in modules if type(getattr(m, "p", None)) is float}
        return Outline(parts=[_line(module) for _, module in modules], settings=rates, options={})

    def for_the_user(self, trained: object) -> object:
        """Of a model with an adapter, only the weights that are not the pretrained ones."""
        models = self.models_in(trained)
        changed = [self._context.frozen.changed_weights(model) for model in models]
        if not any(changed):
            return trained
        parts = [weights or model for weights, model in zip(changed, models, strict=True)]
        return parts[0] if len(parts) == 1 else parts

    def export(self, model: Any, stem: Path) -> Path | None:
        weights = self._context.frozen.changed_weights(model) or model.state_dict()
        for name, value in weights.items():
            weights[name] = value.cpu() if isinstance(value, torch.Tensor) else value
        torch.save(weights, path := stem.with_suffix(".pt"))
        return path

    def save(self, holders: Mapping[Way, Any]) -> object:
        self._summaries.flush()
        # By identity, so that a tensor that several holders share is pickled once.
        read: dict[int, Any] = self._context.frozen.stand_ins()
        return {
            "holders": {way: _save(holder, read, self._orders) for way, holder in holders.items()},
            "random": [generator.get_state() for generator in randomness.generators(self._context)],
            "wrappers": self._context.wrappers,
        }

    def load(self, holders: Mapping[Way, Any], saved: Any, spared: Collection[int]) -> bool:
        pairs = [
            (h, saved["holders"][way]) for way, h in holders.items() if way in saved["holders"]
        ]
        if not all(_fits(holder, state) for holder, state in pairs):
            return False
        if saved["wrappers"] > self._context.wrappers:
            self._context.cell.outbox.notice(
                "The loop wrapped a module in DistributedDataParallel, and the checkpoint has it "
                "unwrapped. Unless every epoch wraps it anew, the ranks now train apart: wrap it "
                "before the loop."
            )
        # First, since this overwrites gradients.
        for holder, state in pairs:
            for name, layout in state["parallel"].items() if isinstance(holder, Module) else ():
                parallel.restore(holder.get_submodule(name), layout)
        for holder, state in pairs:
            _load(holder, state)
        for generator, state in zip(
            randomness.generators(self._context), saved["random"], strict=False
        ):
            generator.set_state(state)
        return True


def _schedule_line(scheduler: Any) -> str:
    """Most go on from the last rate, so they cannot take on another length in mid-run."""
    given = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch"}
    numbers = {k: v for k, v in vars(scheduler).items() if k in given and type(v) in (int, float)}
    return f"{type(scheduler).__name__}({', '.join(f'{k}={v:g}' for k, v in numbers.items())})"


def _line(module: Any) -> str:
    shapes = ", ".join(str(tuple(weight.shape)) for weight in module.parameters(recurse=False))
    return type(module).__name__ + (f" with weights {shapes}" if shapes else "")


def _tensors(module: Any) -> dict[str, Any]:
    """Not its `state_dict`, which leaves out some buffers, and tensors that are attributes."""
    return {
        f"{prefix}.{name}": value
        for prefix, part in module.named_modules()
        for name, value in (part._parameters | part._buffers | vars(part)).items()
        if isinstance(value, torch.Tensor)
    }


def _weights(holder: Any) -> list[Any]:
    """An optimizer's may belong to no module."""
    groups = holder.param_groups if isinstance(holder, Optimizer) else []
    return [weight for group in groups for weight in group["params"]]


def _own_modules(module: Any) -> Iterator[tuple[str, Any]]:
    return ((name, part) for name, part in module.named_modules() if unwrapped(part) is part)


def _read(tensor: Any, read: dict[int, Any]) -> Any:
    if id(tensor) not in read and not is_lazy(tensor):
        is_leaf = tensor.is_leaf
        gradient = tensor.grad if is_leaf else None
        read[id(tensor)] = tensor.detach(), is_leaf and tensor.requires_grad, gradient
    return read.get(id(tensor))


def _save(holder: Any, read: dict[int, Any], orders: Any) -> Any:
    if isinstance(holder, torch.Tensor):
        return _read(holder, read)
    if not isinstance(holder, Module):
        contents = kinds.kind_of_anchor(holder).contents
        weights = [_read(weight, read) for weight in _weights(holder)]
        return (contents(holder), weights) if contents else None
    return {
        "tensors": {name: _read(tensor, read) for name, tensor in _tensors(holder).items()},
        # Such as `training`, or a dropout rate that the loop anneals.
        "scalars": {
            name: {key: value for key, value in vars(part).items() if isinstance(value, _SCALARS)}
            for name, part in _own_modules(holder)
        },
        "parallel": {
            name: parallel.describe(part, orders)
            for name, part in holder.named_modules()
            if isinstance(part, DistributedDataParallel)
        },
    }


def _fits(holder: Any, state: Any) -> bool:
    if not isinstance(holder, Module):
        return True
    tensors = _tensors(holder)
    for name, value in state["tensors"].items():
        if isinstance(value, str) and name in tensors and not frozen.matches(tensors[name], value):
            raise OtherWeightsError(f"the pretrained weights {name.strip('.')} have other values")
    is_waiting = any(is_lazy(tensors.get(name)) and v for name, v in state["tensors"].items())
    return not is_waiting and state["scalars"].keys() == dict(_own_modules(holder)).keys()


def _load(holder: Any, state: Any) -> None:
    if isinstance(holder, torch.Tensor):
        _write(holder, state)
    elif isinstance(holder, Module):
        for name, scalars in state["scalars"].items():
            vars(holder.get_submodule(name)).update(scalars)
        tensors = _tensors(holder)
        for name, value in state["tensors"].items():
            if name in tensors and tensors[name].is_leaf:
                _write(tensors[name], value)
            elif value and not isinstance(value, str):
                owner, _, attribute = name.rpartition(".")
                setattr(holder.get_submodule(owner), attribute, value[0])
    elif state:
        refill(holder, state[0])
        for weight, value in zip(_weights(holder), state[1], strict=True):
            _write(weight, value)


def _write(tensor: Any, state: Any) -> None:
    if state is None or isinstance(state, str):
        return
    data, requires_grad, gradient = state
    tensor.grad = None
    if torch_shards.is_sharded(tensor) or torch_shards.is_sharded(data):
        sharded.put(tensor, data)
    elif (tensor.shape, tensor.dtype) != (data.shape, data.dtype) or tensor.is_sparse:
        tensor.data = data
    elif not torch.equal(tensor, data.to(tensor.device)):
        # In place, so that its views follow. An expanded tensor could not be written to.
        tensor.data.copy_(data)
    tensor.requires_grad = requires_grad
    tensor.grad = gradient if gradient is None else gradient.to(tensor.device)
