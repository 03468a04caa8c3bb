"""For each kind of object: how it is pickled, and how it is updated in place."""

import io
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from nbcluster.shipping.functions import Reduction
from nbcluster.shipping.remote_values import RemoteValue


@dataclass(frozen=True)
class Kind:
    """An object of a kind that has `contents` is an anchor.

    An anchor keeps its identity on the way back. If the cell changed its contents, the
    notebook's own object is refilled with them.
    """

    reduce: Callable[[Any], Reduction] | None = None
    contents: Callable[[Any], Any] | None = None
    refill: Callable[[Any, Any], object] | None = None
    # Pickled empty and refilled afterwards, so that a deep graph of them needs no deep stack.
    deferred: bool = False
    # Called once everything in the parcel is whole.
    settle: Callable[[Any], None] | None = None
    # Strings in the object that may be paths.
    strings: Callable[[Any], list[str]] | None = None
    # The size of a model's weights, which come back however large they are.
    weight_bytes: Callable[[Any], int] | None = None
    # A model or optimizer, though not a deferred one.
    is_model: bool = False
    # Like `reduce`, but as it was before anything read it. A checkpoint can only wind it forward.
    reduce_unread: Callable[[Any], Reduction] | None = None


def constant(reduce: Callable[[Any], Reduction] | None = None, **more: Any) -> Kind:
    return Kind(reduce, contents=lambda value: None, **more)


def portable_attributes(value: object) -> dict[str, Any]:
    """`tf.train.Checkpoint` numbers its restores within a process, and skips an object that has
    a higher number."""
    attributes = dict(vars(value))
    return attributes | {"_self_update_uid": -1} if "_self_update_uid" in attributes else attributes


def replace_attributes(target: object, attributes: dict[str, Any]) -> None:
    vars(target).clear()
    vars(target).update(attributes)


def _refill_instance(target: Any, state: Any) -> None:
    if hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if hasattr(target, "__dict__"):
        replace_attributes(target, attributes or {})
    for name, value in slots.items():
        object.__setattr__(target, name, value)


def _refill_container(target: Any, items: Any) -> None:
    target.clear()
    (target.update if isinstance(target, dict | set) else target.extend)(items)


def _refill_array(target: np.ndarray, values: np.ndarray) -> None:
    target.shape = values.shape
    target[...] = values


def _class_data(cls: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith("_") and not callable(value) and not hasattr(value, "__get__")
    }


def _refill_class(cls: type, data: dict[str, Any]) -> None:
    for name, value in data.items():
        setattr(cls, name, value)


def _reduce_delegating(value: object) -> Reduction:
    return *value.__reduce_ex__(5)[:3], None, None, _refill_instance


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _reduce_file(file: io.IOBase) -> Reduction:
    # `with open(...) as f` leaves one behind, which is no reason to trouble the user.
    return (_closed_file, ()) if file.closed else NotImplemented


PLAIN = Kind()
INSTANCE = Kind(contents=lambda value: value.__getstate__(), refill=_refill_instance)
# Pickle would ask the empty object for `__setstate__`, and its `__getattr__` would recurse.
_DELEGATING = replace(INSTANCE, reduce=_reduce_delegating)
_NUMPY_GENERATOR = Kind(
    contents=lambda generator: generator.bit_generator.state,
    refill=lambda generator, state: setattr(generator.bit_generator, "state", state),
)
NOTEBOOK_CLASS = Kind(contents=_class_data, refill=_refill_class)
# It is watched, but a change can only come back as a new object.
OPAQUE = Kind(contents=lambda value: value.__reduce_ex__(5))
_CONTAINERS: dict[type, Callable[[Any], Any]] = {
    **dict.fromkeys((list, set, deque), list),
    bytearray: bytes,
    **dict.fromkeys((dict, OrderedDict, defaultdict, Counter), dict),
}
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, np.generic, ModuleType)

_FRAMEWORKS = ("torch", "jax", "tensorflow", "keras")
# Those with no global settings, each with our module, which is loaded for the first of its objects.
_LIBRARIES = {
    **dict.fromkeys(("accelerate", "transformers"), "huggingface"),
    **dict.fromkeys(("lightning", "pytorch_lightning"), "lightning"),
    "datasets": "arrow_tables",
}


def frameworks() -> list[Any]:
    """Our modules for the frameworks that this process has loaded."""
    loaded = [name for name in _FRAMEWORKS if name in sys.modules]
    return [import_module(f"nbcluster.shipping.kinds.{name}") for name in loaded]


def settings() -> dict[str, Any]:
    """The loaded frameworks' global settings, such as Keras's dtype policy."""
    return {framework.__name__: framework.settings() for framework in frameworks()}


def kind_of(value: object) -> Kind:
    """The kind of an object wherever it is met."""
    cls: Any = type(value)
    loaded = sys.modules
    return _kind_of_type(
        cls, "tensorflow" in loaded, "keras" in loaded, "torch" in loaded, "jax" in loaded
    )


def kind_of_anchor(value: Any) -> Kind:
    """The same, for a value that has a name. Then containers and arrays are anchors too."""
    if type(value) in _CONTAINERS:
        return Kind(contents=_CONTAINERS[type(value)], refill=_refill_container)
    if type(value) is np.ndarray:
        return Kind(contents=np.ndarray.view, refill=_refill_array)
    if isinstance(value, type):
        return NOTEBOOK_CLASS if value.__module__ == "__main__" else PLAIN
    if isinstance(value, FunctionType):
        return constant()
    if isinstance(value, _ATOMS):
        return PLAIN
    kind = kind_of(value)
    return kind if kind.contents else OPAQUE


@cache
def _kind_of_type(cls: type, *loaded: bool) -> Kind:
    packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    ours = [_LIBRARIES[package] for package in packages if package in _LIBRARIES]
    libraries = [import_module(f"nbcluster.shipping.kinds.{name}") for name in ours]
    for framework in (*libraries, *reversed(frameworks())):
        kind: Kind | None = framework.kind_of_type(cls)
        if kind:
            return kind
    if cls is RemoteValue:
        return constant()
    if issubclass(cls, io.IOBase):
        return Kind(_reduce_file)
    if issubclass(cls, np.random.Generator):
        return _NUMPY_GENERATOR
    if issubclass(cls, random.Random | np.random.RandomState | np.random.BitGenerator):
        return INSTANCE
    return kind_by_pickling(cls)


def pickles_by_state(cls: type) -> bool:
    methods = ("__reduce__", "__reduce_ex__")
    return all(getattr(cls, method) is getattr(object, method) for method in methods)


def kind_by_pickling(cls: type) -> Kind:
    is_python_class = cls.__dictoffset__ != 0 or hasattr(cls, "__slots__")
    has_items = issubclass(cls, (*_ATOMS, *_CONTAINERS, tuple, frozenset, type, FunctionType))
    if (
        not is_python_class
        or not pickles_by_state(cls)
        or has_items
        or cls.__module__ == "builtins"
    ):
        return PLAIN
    return _DELEGATING if hasattr(cls, "__getattr__") else INSTANCE
