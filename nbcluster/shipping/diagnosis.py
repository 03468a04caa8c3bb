"""Saying which part of a value cannot be pickled."""

from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType
from typing import Any

from nbcluster.shipping import kinds
from nbcluster.shipping.packing import Packer

_MOST_PARTS = 200
_DEEPEST = 6


def culprit(name: str, value: object, namespace: Mapping[str, Any]) -> tuple[str, object]:
    """The innermost part that fails by itself, as the user would write it, and its value."""
    seen = {id(value)}
    for _ in range(_DEEPEST):
        for suffix, part in islice(_parts(value), _MOST_PARTS):
            if id(part) not in seen and not _pickles(part, namespace):
                seen.add(id(part))
                name, value = name + suffix, part
                break
        else:
            break
    return name, value


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif isinstance(value, FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f" (through its variable {variable})", cell.cell_contents
    elif isinstance(value, type) or kinds.kind_of(value).refill:
        attributes = getattr(value, "__dict__", {})
        # Those that the user set come first.
        for key in sorted(attributes, key=lambda key: (key.startswith("_"), key == "build")):
            yield f".{key}", attributes[key]


def _pickles(value: object, namespace: Mapping[str, Any]) -> bool:
    try:
        Packer(namespace).add(value)
    except Exception:
        return False
    return True
