"""Pickling functions so that they keep their real globals and their source.

cloudpickle gives each function a private copy of its globals and forgets its file name. A cell
needs neither: a function must see what the cell assigns, and AutoGraph must find its source.
"""

import importlib
import linecache
import marshal
import pkgutil
import sys
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from nbcluster.protocol import tested
from nbcluster.protocol.errors import ClusterError

Reduction = tuple[Any, ...]

_PROMPTS = {"getpass": "getpass:getpass", "raw_input": "builtins:input"}
_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
    "__dict__",
)


def is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "__main__")
    if module is None or module.__name__ == "__main__":
        return False
    found: object = module
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value


class ModuleGlobals:
    """Unpickles as the globals of a module."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Reduction:
        return _module_globals, (self.name,)


def home_module(function: FunctionType) -> str | None:
    """The importable module whose globals the function has."""
    name: str = function.__globals__.get("__name__", "__main__")
    module = sys.modules.get(name)
    is_home = name != "__main__" and getattr(module, "__dict__", None) is function.__globals__
    return name if is_home else None


def reduce_function(function: FunctionType, home: object) -> Reduction:
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    arguments = (function.__code__, home, function.__closure__)
    return _function, arguments, attributes, None, None, _set_attributes


def reduce_code(code: CodeType) -> Reduction:
    # Format 2 has no back references, which would make equal code give different bytes.
    return _code, (marshal.dumps(code, 2), sys.version_info[:2])


def reduce_cell(cell: CellType) -> Reduction:
    try:
        state = {"cell_contents": cell.cell_contents}
    except ValueError:
        state = {}
    return _cell, (), state, None, None, _set_attributes


def is_kernels_prompt(value: object) -> bool:
    """In a notebook, `getpass.getpass` and `input` are methods of the kernel."""
    is_prompt = isinstance(value, MethodType) and value.__name__ in _PROMPTS
    return is_prompt and hasattr(getattr(value, "__self__", None), "stdin_socket")


def reduce_prompt(method: MethodType) -> Reduction:
    return pkgutil.resolve_name, (_PROMPTS[method.__name__],)


def register_source(filename: str, source: str) -> None:
    # With no modification time, linecache keeps the entry although there is no such file.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)


def _code(data: bytes, python: tested.Series) -> CodeType:
    """Another version would take it for its own bytecode, and crash."""
    if python != sys.version_info[:2]:
        raise ClusterError(
            f"It holds a function from Python {tested.spelled(python)}, which cannot run under "
            f"Python {tested.spelled(sys.version_info[:2])}."
        )
    code: CodeType = marshal.loads(data)
    return code


def _module_globals(name: str) -> dict[str, Any]:
    return vars(importlib.import_module(name))


def _function(
    code: CodeType, home: dict[str, Any], closure: tuple[CellType, ...] | None
) -> FunctionType:
    return FunctionType(code, home, closure=closure)


def _cell() -> CellType:
    return CellType()


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)
