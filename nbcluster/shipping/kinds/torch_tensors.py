"""How PyTorch's tensors travel. Imported only where PyTorch already is.

A tensor is a view of a storage, and both are anchors. So the bytes travel once and out of band,
views and tied weights stay tied, and training in place refills the notebook's own memory.
"""

from typing import Any

import numpy as np
import torch

from nbcluster.shipping import held
from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.kinds import Kind, constant

# A small view of a larger storage takes only its own bytes along.
_SLICE_ABOVE = 2**20
# Smaller storages are copied on arrival, which aligns them, and lets go of the file behind them.
_MAP_ABOVE = 2**24


def device_here(kind: str) -> Any:
    """What was on the sender's accelerator goes on this process's, if it has one."""
    if kind in ("cpu", "meta"):
        return torch.device(kind)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        return torch.device(accelerator.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


def _as_tensor(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _bytes(storage: Any) -> np.ndarray:
    # Of a slice, since `numpy()` would leave the user's own storage unable to grow.
    return np.asarray(_as_tensor(storage[:].cpu()).numpy())


def _reduce_storage(storage: Any) -> Reduction:
    return _storage, (_bytes(_noted(storage)), storage.device.type)


def _storage(data: np.ndarray, device: str) -> Any:
    tensor = torch.from_numpy(data).to(device_here(device), copy=data.nbytes < _MAP_ABOVE)
    return _noted(tensor.untyped_storage())


def _noted(storage: Any) -> Any:
    if storage.device.type == "cpu":
        held.note(storage, storage.nbytes(), _bytes)
    return storage


def _refill_storage(storage: Any, data: np.ndarray) -> None:
    if storage.nbytes() != data.nbytes:
        storage.resize_(data.nbytes)
    if data.nbytes:
        _as_tensor(storage).copy_(torch.from_numpy(data))


def _typed_storage(storage: Any, dtype: Any) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _is_ordinary(tensor: Any) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout is torch.strided and not (
        is_special or tensor.is_conj() or tensor.is_neg()
    )


def _geometry(tensor: Any) -> tuple[Any, ...]:
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    shape, strides, width = tuple(tensor.shape), tensor.stride(), tensor.element_size()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = span * width if tensor.numel() else 0
    if storage.nbytes() > max(2 * span, _SLICE_ABOVE):
        storage, offset = storage[offset * width : offset * width + span], 0
    return tensor.dtype, storage, offset, shape, strides


def _view(dtype: Any, storage: Any, *layout: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)


def _extras(tensor: Any) -> tuple[bool, Any, dict[str, Any]]:
    """A computed tensor, such as a loss, leaves its graph behind."""
    if not tensor.is_leaf:
        return False, None, dict(vars(tensor))
    return tensor.requires_grad, tensor.grad, dict(vars(tensor))


def _set_extras(tensor: Any, extras: tuple[bool, Any, dict[str, Any]]) -> None:
    if tensor.is_leaf:
        tensor.requires_grad, tensor.grad = extras[:2]
    vars(tensor).update(extras[2])


def _reduce_tensor(tensor: Any) -> Reduction:
    if torch.nn.parameter.is_lazy(tensor) or not _is_ordinary(tensor):
        return NotImplemented  # type: ignore[no-any-return]
    return _tensor, (type(tensor), *_geometry(tensor)), _extras(tensor), None, None, _set_extras


def _tensor(cls: type, *geometry: Any) -> Any:
    return torch.Tensor._make_subclass(cls, _view(*geometry))


def _tensor_contents(tensor: Any) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    data = _geometry(tensor) if _is_ordinary(tensor) else tensor.detach()
    return type(tensor), data, _extras(tensor)


def _refill_tensor(tensor: Any, contents: Any) -> None:
    cls, data, extras = contents
    data = _view(*data) if isinstance(data, tuple) else data
    if tensor.is_leaf:
        tensor.grad, tensor.requires_grad = None, False
    tensor.data = data
    # A lazy module's parameter changes class once it has its shape.
    tensor.__class__ = cls
    _set_extras(tensor, extras)


def _weight_bytes(tensor: Any) -> int:
    if type(tensor) is not torch.nn.Parameter:
        return 0
    return int(tensor.numel() * tensor.element_size())


def _generator(device: str, state: np.ndarray) -> Any:
    generator = torch.Generator(device_here(device))
    # Another device's generator has a state of another form.
    if generator.device.type == device:
        _refill_generator(generator, state)
    return generator


def _generator_state(generator: Any) -> np.ndarray:
    return np.asarray(generator.get_state().numpy())


def _refill_generator(generator: Any, state: np.ndarray) -> None:
    generator.set_state(torch.tensor(state))


def _default_generator() -> Any:
    return torch.default_generator


def _reduce_generator(generator: Any) -> Reduction:
    if generator is torch.default_generator:
        return _default_generator, ()
    return _generator, (generator.device.type, _generator_state(generator))


_TENSOR = Kind(_reduce_tensor, _tensor_contents, _refill_tensor, weight_bytes=_weight_bytes)
# By exact type. A subclass of a tensor pickles itself, and comes down to storages.
KINDS: dict[type, Kind] = {
    torch.Tensor: _TENSOR,
    torch.nn.Parameter: _TENSOR,
    torch.nn.UninitializedParameter: _TENSOR,
    torch.nn.UninitializedBuffer: _TENSOR,
    torch.UntypedStorage: Kind(_reduce_storage, _bytes, _refill_storage),
    torch.storage.TypedStorage: Kind(
        lambda typed: (_typed_storage, (typed._untyped_storage, typed.dtype))
    ),
    torch.Generator: Kind(_reduce_generator, _generator_state, _refill_generator),
    torch.device: constant(lambda device: (device_here, (device.type,))),
}
