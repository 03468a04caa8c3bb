"""The public classes are handles: they hold no state, and each wraps one internal object."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

Inner = TypeVar("Inner")
Handle = TypeVar("Handle")


def one_for_each(wrap: Callable[[Inner], Handle]) -> Callable[[Inner], Handle]:
    """So that users can compare handles with `is`, and keep them in sets."""
    handles: WeakValueDictionary[Inner, Handle] = WeakValueDictionary()
    return lambda inner: handles.setdefault(inner, wrap(inner))
