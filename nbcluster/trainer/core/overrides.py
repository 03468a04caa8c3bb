"""Replacing a library's function with one that gets the original as its next argument.

Whatever else a replacement needs is bound to it beforehand, with `functools.partial`.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]


def override(owner: Any, name: str, replacement: Function) -> None:
    setattr(owner, name, _wrap(getattr(owner, name), replacement))


@contextlib.contextmanager
def overridden(instance: Any, name: str, replacement: Function) -> Iterator[None]:
    """One object's method, for a while. The original is its own class's, so a subclass's too."""
    attributes = vars(instance)
    before = attributes.get(name)
    attributes[name] = functools.partial(replacement, getattr(instance, name))
    try:
        yield
    finally:
        attributes.pop(name, None)
        if before is not None:
            attributes[name] = before


def override_everywhere(function: Function, replacement: Function) -> None:
    """For a function that several modules export, as `keras` and `tf.keras` do."""
    wrapper = _wrap(function, replacement)
    for name, module in list(sys.modules.items()):
        if name.startswith(("tensorflow", "tensorboard", "keras")):
            attributes = vars(module)
            attributes |= {key: wrapper for key, value in attributes.items() if value is function}


def _wrap(original: Function, replacement: Function) -> Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    return called_as_it_is(wrapper)


def called_as_it_is(function: Function) -> Function:
    """TensorFlow's AutoGraph does not convert a function with this mark."""
    vars(function)["autograph_info__"] = None
    return function
