"""Undoing what a step does to Python's objects.

Under PyTorch a step is plain Python, which may count its calls, fill a queue or move a scheduler
on. The split check runs it several more times, and must leave no trace of that.
"""

import dis
import io
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import is_
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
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
from nbcluster.trainer.core.tracebacks import is_the_users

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
        waiting, seen = list(roots), dict[int, Any]()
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
            self._undos += [partial(setattr, value, "cell_contents", x) for x in _contents(value)]
            return _contents(value)
        elif kind in (MethodType, BuiltinMethodType):
            return [value.__self__, getattr(value, "__func__", None)]
        elif kind is FunctionType:
            return self._note_function(value) if is_the_users(value.__code__.co_filename) else []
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
        methods = _users_methods(kind)
        if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase | EpochIterator):
            self.has_iterator = True
        if issubclass(kind, torch.optim.Optimizer):
            self.optimizers.append(value)
        if issubclass(kind, keras.Variable) and value._value is not None:
            self.names[place_of(value._value)] = value.path
        is_followed = methods or issubclass(kind, _HOLDERS) or kind.__name__ == "SimpleNamespace"
        return [getattr(value, "__dict__", None), *methods] if is_followed else []

    def _note_function(self, function: Any) -> list[Any]:
        uses, scope = set(_uses(function.__code__)), function.__globals__
        names = {name for name, _ in uses}
        named = {name: scope[name] for name, is_global in uses if is_global and name in scope}
        self._undos.append(partial(scope.update, named))
        self._mappings.append((scope, named))
        # An input's threads may be drawing from these, so they are left alone where possible.
        cells = function.__closure__ or ()
        values = [*named.values(), *(value for cell in cells for value in _contents(cell))]
        modules = [value.__name__ for value in values if type(value) is ModuleType]
        shared: list[Any] = [random._inst] * ("random" in modules)
        if "numpy.random" in modules or ("numpy" in modules and "random" in names):
            shared.append(np.random.mtrand._rand)
        return [*named.values(), *cells, *shared]


def _forget_global_generator(python_state: Any) -> None:
    """Keras makes it at the first draw, with a seed from Python's."""
    if global_state.get_global_attribute(GLOBAL_SEED_GENERATOR) is not None:
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, None)
        random.setstate(python_state)


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def _users_methods(kind: type) -> list[Any]:
    return [
        method
        for base in kind.__mro__
        if not _is_a_librarys(str(base.__module__))
        for method in vars(base).values()
        if type(method) is FunctionType and is_the_users(method.__code__.co_filename)
    ]


@cache
def _is_a_librarys(module: str) -> bool:
    return module.partition(".")[0] in ("keras", "torch", "builtins")


def _uses(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each name, and whether it is a global's."""
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname:
            yield each.argval, "GLOBAL" in each.opname
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _uses(inner)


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
