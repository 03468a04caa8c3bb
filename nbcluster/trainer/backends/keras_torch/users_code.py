"""Finding the user's functions behind decorators, and the names that they use."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial, partialmethod
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from nbcluster.trainer.core.tracebacks import is_the_users, is_users_function


def is_users_module(value: Any) -> bool:
    file = vars(value).get("__file__") if type(value) is ModuleType else None
    return bool(file and is_the_users(file))


def contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def wrapped_by(value: Any) -> list[Any]:
    """What a decorator's result calls, and the arguments that it has bound."""
    kind = type(value)
    if issubclass(kind, staticmethod | classmethod):
        return [value.__func__]
    if issubclass(kind, property):
        return [value.fget, value.fset]
    if issubclass(kind, cached_property):
        return [value.func]
    if issubclass(kind, partial | partialmethod):
        return [value.func, *value.args, *value.keywords.values()]
    attributes = getattr(value, "__dict__", {}) if callable(value) else {}
    if "__wrapped__" in attributes:
        return [attributes["__wrapped__"]]
    cells = value.__closure__ or () if kind is FunctionType else ()
    return [each for cell in cells for each in contents(cell) if is_users_function(each)]


def users_methods(kind: type) -> list[Any]:
    """As the class has them, with their decorators."""
    bases = [base for base in kind.__mro__ if not _is_a_librarys(str(base.__module__))]
    return [method for base in bases for method in vars(base).values() if _has_users_code(method)]


def uses(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each name, with the instruction that uses it."""
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname:
            yield each.argval, each.opname
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from uses(inner)


def _has_users_code(value: Any, depth: int = 8) -> bool:
    inner = wrapped_by(value) if depth else []
    return is_users_function(value) or any(_has_users_code(each, depth - 1) for each in inner)


@cache
def _is_a_librarys(module: str) -> bool:
    return module.partition(".")[0] in ("keras", "torch", "builtins")
