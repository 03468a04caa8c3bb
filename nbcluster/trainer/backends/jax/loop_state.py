"""What a loop's `state` is by now. JAX's values are immutable, so the loop rebinds their names."""

import dataclasses
import dis
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice, takewhile
from types import FrameType
from typing import Any

import jax

from nbcluster.shipping.results import is_machinery
from nbcluster.trainer.checkpoint.snapshot import is_the_users_class
from nbcluster.trainer.core.tracebacks import is_the_users

# A variable's name, then keys and attributes.
_Way = tuple[Any, ...]
_DEEPEST, _MOST_PARTS = 4, 1000


def nnx_classes(*names: str) -> tuple[type, ...]:
    found = vars(sys.modules.get("flax.nnx", sys))
    return tuple(found[name] for name in names if name in found)


def parts_of(value: Any) -> dict[Any, Any]:
    cls = type(value)
    if issubclass(cls, Mapping):
        return dict(islice(value.items(), _MOST_PARTS))
    if issubclass(cls, list | tuple):
        return dict(zip(getattr(cls, "_fields", range(_MOST_PARTS)), value, strict=False))
    is_open = dataclasses.is_dataclass(cls) or is_the_users_class(cls)
    is_nnx = issubclass(cls, nnx_classes("Pytree", "Object"))
    return dict(getattr(value, "__dict__", {})) if is_open or is_nnx else {}


class LoopState:
    def __init__(self, first: Any) -> None:
        """Call it below the user's line that begins the loop."""
        frame = sys._getframe()
        while frame.f_back and not is_the_users(frame.f_code.co_filename):
            frame = frame.f_back
        self.first, self._frame = first, frame
        self.shapes = [leaf.shape for leaf in _leaves(first) if isinstance(leaf, jax.Array)]
        self._ways: dict[int, list[_Way]] = defaultdict(list)
        self._wanted = set(map(id, _with_items(first)))
        variables, named = self._variables(), _names_in_the_call(frame)
        named &= variables.keys()
        for name in sorted(named):
            self._search((name,), variables[name])
        # Another name for the same value, such as `best = params`, goes its own way.
        self._ways = {
            key: [w for w in ways if not w[1:]] or ways for key, ways in self._ways.items()
        }
        direct = {id(variables[name]) for name in named}
        for name, value in variables.items():
            if id(value) in self._wanted and id(value) not in direct and not is_machinery(name):
                self._ways.setdefault(id(value), []).append((name,))

    def now(self) -> Any:
        return self._follow(self.first, self._variables()) if self._ways else self.first

    def _variables(self) -> dict[str, Any]:
        return {**self._frame.f_globals, **self._frame.f_locals}

    def _search(self, way: _Way, value: Any) -> None:
        if id(value) in self._wanted:
            self._ways[id(value)].append(way)
        for key, part in parts_of(value).items() if len(way) < _DEEPEST else ():
            self._search((*way, key), part)

    def _follow(self, first: Any, variables: dict[str, Any]) -> Any:
        for name, *keys in self._ways.get(id(first), ()):
            value = variables.get(name, first)
            for key in keys:
                value = parts_of(value).get(key, first)
            if value is not first:
                return value
        if type(first) is dict:
            return {key: self._follow(part, variables) for key, part in first.items()}
        if type(first) in (list, tuple):
            return type(first)(self._follow(part, variables) for part in first)
        return first


def _with_items(value: Any) -> Iterator[Any]:
    """Equal numbers may be one object, whatever their names."""
    if not isinstance(value, int | float | str | None):
        yield value
    if type(value) in (dict, list, tuple):
        for part in parts_of(value).values():
            yield from _with_items(part)


def _leaves(state: Any) -> list[Any]:
    try:
        return list(jax.tree.leaves(state))
    except (TypeError, ValueError):
        # Its keys cannot be sorted.
        return []


def _names_in_the_call(frame: FrameType) -> set[str]:
    before = [each for each in dis.get_instructions(frame.f_code) if each.offset < frame.f_lasti]
    line = takewhile(lambda each: not each.opname.startswith(("STORE", "POP")), reversed(before))
    loads = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
    names = (each.argval for each in line if each.opname.startswith(loads))
    return {name for each in names for name in ([each] if isinstance(each, str) else each)}
