"""Looking inside a value that cannot travel."""

import gc
from collections.abc import Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

from nbcluster.shipping import kinds
from nbcluster.shipping.packing import Packer

_MOST_PARTS = 200
_DEEPEST = 6
_MOST_OBJECTS = 20_000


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


def models_inside(value: object, namespace: Mapping[str, Any]) -> tuple[str, ...]:
    """The names of the models, layers and optimizers that the value refers to, nearest first."""
    names = {id(v): name for name, v in namespace.items() if _is_model(v)}
    seen, level, found = {id(namespace), id(value)}, [value], []
    while names and level and len(seen) < _MOST_OBJECTS:
        inner = {id(part): part for part in gc.get_referents(*level) if id(part) not in seen}
        seen.update(inner)
        found += [names[key] for key in inner.keys() & names.keys()]
        level = [
            part for key, part in inner.items() if key not in names and not _leads_everywhere(part)
        ]
    return tuple(found)


def _is_model(value: object) -> bool:
    kind = kinds.kind_of(value)
    return kind.deferred or kind.is_model


def _leads_everywhere(part: object) -> bool:
    is_globals = type(part) is dict and "__builtins__" in part
    return is_globals or issubclass(type(part), type | ModuleType)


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
