"""Replacing an attribute of TensorFlow's or Keras's with a function that can call the original."""

import functools
from collections.abc import Callable
from typing import Any

from tensorflow.python.autograph.impl.api import autograph_artifact


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # AutoGraph calls a function with this mark as it is, as it does TensorFlow's own.
    setattr(owner, name, autograph_artifact(wrapper))


def overrides(owner: Any, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`replace`, as a decorator. It takes effect on import, and only trainers import this."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            replace(owner, name, replacement)
        return replacement

    return decorate
