"""Replacing an attribute of TensorFlow's or Keras's with a function that can call the original."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from tensorflow.python.autograph.impl.api import autograph_artifact

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _wrap(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # AutoGraph calls a function with this mark as it is, as it does TensorFlow's own.
    return autograph_artifact(wrapper)


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` gets the original as its first argument."""
    setattr(owner, name, _wrap(getattr(owner, name), replacement))


def overrides(owner: Any, *names: str) -> Decorator:
    """`replace`, as a decorator. It takes effect on import, and only trainers import this."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        for name in names:
            replace(owner, name, replacement)
        return replacement

    return decorate


def overrides_everywhere(*functions: Callable[..., Any]) -> Decorator:
    """For a function that several modules export, as `keras` and `tf.keras` do."""

    def decorate(replacement: Callable[..., Any]) -> Callable[..., Any]:
        wrappers = {id(function): _wrap(function, replacement) for function in functions}
        for name, module in list(sys.modules.items()):
            if name.startswith(("tensorflow", "tensorboard", "keras")):
                attributes = vars(module)
                attributes |= {
                    key: wrappers[id(value)]
                    for key, value in attributes.items()
                    if id(value) in wrappers
                }
        return replacement

    return decorate
