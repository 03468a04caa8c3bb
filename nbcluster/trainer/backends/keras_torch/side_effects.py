"""Undoing what a step does to Python's objects.

Under PyTorch a step is plain Python, which may count its calls, fill a queue or move a scheduler
on. The split check runs it several more times, and must leave no trace of that.
"""

import io
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from operator import is_
from types import BuiltinMethodType, CellType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
import torch

from nbcluster.keras_compat import (
    GLOBAL_SEED_GENERATOR,
    EpochIterator,
    KerasSaveable,
    global_state,
    tracking,
)
from nbcluster.trainer.backends.keras_torch.held_still import place_of
from nbcluster.trainer.backends.keras_torch.users_code import (
    contents,
    is_users_module,
    users_methods,
    uses,
    wrapped_by,
)
from nbcluster.trainer.core.tracebacks import is_users_function

# What is larger is taken for data, which a step only reads.
_MOST_ITEMS, _MOST_BYTES = 10_000, 2**24
_ATOMS = (type(None), bool, int, float, str, bytes)
_HOLDERS = (
    *(KerasSaveable, keras.Variable, keras.random.SeedGenerator, tracking.Tracker),
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    torch.amp.GradScaler,
)
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
}


class SideEffects:
    """The state of all that `roots` lead to, also through the variables that the user's code names.
    Writes to a tensor's memory are `HeldStill`'s to undo."""

    def __init__(self, *roots: Any) -> None:
        self.optimizers: list[Any] = []
        # Nothing can put back what is drawn from one.
        self.has_iterator = False
        self.names: dict[Hashable, str] = {}
        self._undos: list[Callable[[], object]] = []
        self._mappings: list[tuple[Any, dict[Any, Any]]] = []
        self._tensors: list[tuple[Any, Any, Any]] = []
        if global_state.get_global_attribute(GLOBAL_SEED_GENERATOR) is None:
            self._undos.append(partial(_forget_global_generator, random.getstate()))
        self._seen: dict[int, Any] = {}
        self.follow(*roots)

    def follow(self, *roots: Any) -> None:
        """What has been reached before keeps the state that it had then."""
        waiting, seen = list(roots), self._seen
        while waiting:
            value = waiting.pop()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._note(value)

    def changes(self) -> Iterator[tuple[Hashable, str, Any, Any]]:
        """Each number or tensor that one like it has replaced: a key, its name, and both."""
        for mapping, items in self._mappings:
            for name, before in items.items():
                if (now := mapping.get(name)) is not before and _are_alike(before, now):
                    yield (id(mapping), name), str(name), before, now
        for tensor, data, _ in self._tensors:
            if place_of(tensor) != place_of(data) and _are_alike(data, tensor):
                yield id(tensor), self.names.get(place_of(data), ""), data, tensor

    def undo(self) -> None:
        for undo in self._undos:
            undo()
        for tensor, data, gradient in self._tensors:
            tensor.data, tensor.grad = data, gradient

    def _note(self, value: Any) -> list[Any]:
        """Returns what it leads to."""
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if value.is_leaf and value.layout is torch.strided:
                self._tensors.append((value, value.data, value.grad))
        elif issubclass(kind, dict):
            return self._note_mapping(value)
        elif issubclass(kind, list | set | deque):
            self._undos.append(partial(_refill, value, items := list(value)))
            return items if len(items) <= _MOST_ITEMS else []
        elif issubclass(kind, tuple):
            return list(value[:_MOST_ITEMS])
        elif kind in _GENERATORS:
            read, write = _GENERATORS[kind]
            self._undos.append(partial(write, value, read(value)))
        elif kind is np.ndarray:
            if value.flags.writeable and value.nbytes <= _MOST_BYTES:
                self._undos.append(partial(np.copyto, value, value.copy()))
        elif kind is CellType:
            self._undos += [partial(setattr, value, "cell_contents", x) for x in contents(value)]
            return contents(value)
        elif kind in (MethodType, BuiltinMethodType):
            return [value.__self__, getattr(value, "__func__", None)]
        elif is_users_function(value):
            return self._note_function(value)
        elif issubclass(kind, type):
            return users_methods(value)
        else:
            return self._note_object(value)
        return []

    def _note_mapping(self, mapping: Any) -> list[Any]:
        self._mappings.append((mapping, items := dict(mapping)))
        self._undos.append(partial(_refill, mapping, items))
        for name, value in items.items():
            if issubclass(type(value), torch.Tensor) and value.layout is torch.strided:
                self.names.setdefault(place_of(value), str(name))
        return list(items.values()) if len(items) <= _MOST_ITEMS else []

    def _note_object(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        methods = users_methods(kind)
        if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase | EpochIterator):
            self.has_iterator = True
        if issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(value)
        if issubclass(kind, keras.Variable) and value._value is not None:
            self.names[place_of(value._value)] = value.path
        is_followed = methods or issubclass(kind, _HOLDERS) or kind.__name__ == "SimpleNamespace"
        own = [getattr(value, "__dict__", None), *methods] if is_followed else []
        return [*own, *wrapped_by(value)]

    def _note_function(self, function: Any) -> list[Any]:
        used, cells = set(uses(function.__code__)), function.__closure__ or ()
        names = {name for name, _ in used}
        named = self._note_names(function.__globals__, {n for n, op in used if "GLOBAL" in op})
        values = [*named, *(value for cell in cells for value in contents(cell))]
        values += [sys.modules.get(name) for name, op in used if op == "IMPORT_NAME"]
        # As in `utils.optimizer`. The list grows by a package's modules.
        entered = set()
        for value in values:
            if is_users_module(value) and value not in entered:
                entered.add(value)
                values += self._note_names(vars(value), names)
        # An input's threads may be drawing from these, so they are left alone where possible.
        modules = [value.__name__ for value in values if type(value) is ModuleType]
        shared: list[Any] = [random._inst] * ("random" in modules)
        if "numpy.random" in modules or ("numpy" in modules and "random" in names):
            shared.append(np.random.mtrand._rand)
        return [*values, *cells, *shared, function.__defaults__, function.__kwdefaults__]

    def _note_names(self, scope: dict[str, Any], names: set[str]) -> list[Any]:
        named = {name: scope[name] for name in names if name in scope}
        self._undos.append(partial(scope.update, named))
        self._mappings.append((scope, named))
        return list(named.values())


def _forget_global_generator(python_state: Any) -> None:
    """Keras makes it at the first draw, with a seed from Python's."""
    if global_state.get_global_attribute(GLOBAL_SEED_GENERATOR) is not None:
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, None)
        random.setstate(python_state)


def _are_alike(before: Any, now: Any) -> bool:
    if not all(issubclass(type(x), torch.Tensor | int | float | np.number) for x in (before, now)):
        return False
    return tuple(getattr(before, "shape", ())) == tuple(getattr(now, "shape", ()))


def _refill(container: Any, items: Any) -> None:
    """By the plain type's methods, since Keras's containers track what is added to them."""
    values = (container.values(), items.values()) if isinstance(items, dict) else (container, items)
    if len(container) == len(items) and all(map(is_, *values)):
        return
    base: Any = next(b for b in (OrderedDict, dict, list, set, deque) if isinstance(container, b))
    base.clear(container)
    if isinstance(items, dict):
        for name, value in items.items():
            base.__setitem__(container, name, value)
    else:
        (set.update if base is set else base.extend)(container, items)
