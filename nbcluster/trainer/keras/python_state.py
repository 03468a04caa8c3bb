"""Whether an input's Python code gives results that depend on its earlier calls.

If it does, a rank that skipped some calls would get other results than one process. The code is
read first, which also finds what it does only now and then. Then a call is watched, which also
finds what a library does for it.
"""

import contextlib
import dis
import functools
import inspect
import pickle
import random
import re
import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from nbcluster.trainer.core.seeds import TorchSeed, entropy
from nbcluster.trainer.keras.in_place import changed_in_place

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NUMPY_GENERATORS = (np.random.RandomState, np.random.BitGenerator)
_OTHER_GENERATORS = ("SeedGenerator", "Generator")
_MUTATORS = re.compile("append(left)?|pop(left|item)?|extend|insert|remove|add|update|rotate")
# What these draw is found by name, or by watching a call.
_KNOWN = {"numpy", "PIL", "cv2", "pandas", "tensorflow", "keras", "torch", "nbcluster"}
_DRAWING_FUNCTIONS = re.compile(
    r"(tensorflow|keras|torch)\.(?!.*stateless).*rand|"
    r"torch\.(.*\.)?(normal|bernoulli|multinomial|poisson|dropout)$"
)
_MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES = 5000, 64, 2**16
_DRAWS = "draws from a random generator that outlives the call"
_UNKNOWN = object()
_AUTOGRAPH = ModuleType("autograph")


def kept_by(function: Any) -> str | None:
    """What it does to keep a state, as far as its code shows, in words that follow "it"."""
    try:
        return _state_in(function)
    except Exception:
        return "could not be looked into"


def _state_in(function: Any) -> str | None:
    for value in _reached([function], _named_by):
        if isinstance(value, _Write):
            return f"changes `{value.name}`"
        if _draws(value):
            return _DRAWS
        if isinstance(value, Iterator) and not getattr(value, "writable", bool)():
            return "reads from an iterator"
        if package := _unknown_library(value):
            return f"uses {package}, which may keep a state"
    return None


def fingerprint(functions: list[Any]) -> list[Any]:
    """It differs after a call that has changed a global generator, or what the code can reach."""
    found: list[Any] = [random.getstate(), pickle.dumps(np.random.get_state(legacy=False))]
    found.append(TorchSeed.save())
    if source := entropy():
        found.append(source.getstate())
    # A user's object may refuse to be read. What came before it still counts.
    with contextlib.suppress(Exception):
        found.extend(map(_summary, _reached(functions, _held_by)))
    return found


class _Write:
    def __init__(self, name: str) -> None:
        self.name = name


def _draws(value: Any) -> bool:
    if isinstance(value, (random.Random, np.random.Generator, *_NUMPY_GENERATORS)):
        return True
    if _is_library(type(value)) and type(value).__name__ in _OTHER_GENERATORS:
        return True
    if isinstance(value, type | ModuleType) or not callable(value):
        return False
    owner = getattr(value, "__self__", None)
    if owner is not None and not isinstance(value, MethodType) and _draws(owner):
        return True
    # The frameworks' own, such as `tf.image.random_crop`.
    name = f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}"
    return bool(_DRAWING_FUNCTIONS.match(name))


def _unknown_library(value: Any) -> str | None:
    if isinstance(value, ModuleType):
        module: Any = value.__name__
    else:
        has_own = isinstance(value, type | FunctionType | BuiltinFunctionType)
        module = (value if has_own else type(value)).__module__
    package = str(module).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = "site-packages" in path or "dist-packages" in path
    return package if is_installed and package not in _KNOWN else None


def _is_library(value: Any) -> bool:
    if isinstance(value, FunctionType):
        path = value.__code__.co_filename
    else:
        module = sys.modules.get(value.__module__)
        is_builtin = value.__module__ in sys.builtin_module_names
        path = _LIBRARIES[0] if is_builtin else getattr(module, "__file__", None) or ""
    return path.startswith(_LIBRARIES) or "site-packages" in path


def _reached(roots: list[Any], parts_of: Callable[[Any], list[Any]]) -> Iterator[Any]:
    waiting, seen = deque(roots), dict[int, Any]()
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if isinstance(value, int | float | str | None):
            yield value
        elif (key := _key(value)) not in seen:
            seen[key] = value
            yield value
            waiting += parts_of(value)


def _key(value: Any) -> int:
    """A method is a new object whenever it is looked up."""
    if isinstance(value, MethodType):
        return hash((id(value.__func__), id(value.__self__)))
    return id(value)


def _named_by(value: Any) -> list[Any]:
    """What using it uses. An object of the user's counts only by what its code names."""
    owner, function = _UNKNOWN, value
    if isinstance(value, MethodType):
        owner, function = value.__self__, value.__func__
        if not isinstance(function, FunctionType) or _is_library(function):
            return [owner]
    if isinstance(function, FunctionType):
        if _is_library(function):
            return list(closure(function).values())
        names = function.__globals__ | closure(function)
        code = function.__code__
        arguments = code.co_varnames[: code.co_argcount]
        local = dict(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
        local |= dict.fromkeys(arguments[:1], owner) if owner is not _UNKNOWN else {}
        found = list(_read(code, names | local, {*local}, {*code.co_freevars}))
        found += map(_Write, changed_in_place(code, shared={*local}))
        if "super" in code.co_names and owner is not _UNKNOWN:
            inherited = (
                vars(base).get(name) for base in type(owner).__mro__ for name in code.co_names
            )
            own = (f for f in inherited if isinstance(f, FunctionType) and not _is_library(f))
            found += [MethodType(each, owner) for each in own]
        return found
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, type | ModuleType):
        return []
    if _is_library(type(value)):
        return _contents(value)
    special = ("__call__", "__getitem__", "call")
    return [_attribute(value, name) for name in special]


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__self__, *_named_by(value)]
    if isinstance(value, FunctionType | functools.partial):
        return _named_by(value)
    return [] if isinstance(value, type | ModuleType) else _contents(value)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(islice(value.values(), _MOST_ITEMS))
    if isinstance(value, list | tuple | deque):
        return list(islice(value, _MOST_ITEMS))
    # Tables fill caches of their own as they are read, and loggers lead everywhere.
    if type(value).__module__.partition(".")[0] in ("pandas", "logging", "h5py", "pathlib"):
        return []
    with contextlib.suppress(AttributeError, TypeError):
        return list(object.__getattribute__(value, "__dict__").values())
    return []


def closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def _read(code: CodeType, names: dict[str, Any], local: set[str], outer: set[str]) -> Iterator[Any]:
    """The value of each dotted name in the code, and a `_Write` for each change to one."""
    names, local = dict(names), set(local)
    value, is_converted = _UNKNOWN, False
    for step in dis.get_instructions(code):
        op, name = step.opname, step.argval
        # Newer Pythons load two locals at once.
        name = name[-1] if isinstance(name, tuple) and "FAST" in op else name
        if op in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and value is not _UNKNOWN:
            if isinstance(value, list | set | deque) and _MUTATORS.fullmatch(name):
                yield _Write(f"a {type(value).__name__}")
            # AutoGraph writes `ag__.ld(np).random`.
            is_converted = name == "ld"
            owner, value = value, _UNKNOWN if is_converted else _attribute(value, name)
            if value is _UNKNOWN and not is_converted:
                yield owner
            continue
        if op == "EXTENDED_ARG" or (is_converted and op in ("PRECALL", "CALL", "CALL_METHOD")):
            is_converted &= op in ("PRECALL", "EXTENDED_ARG")
            continue
        is_outer = op == "STORE_GLOBAL" or (op == "STORE_DEREF" and name in outer)
        if is_outer or op == "STORE_ATTR":
            yield _Write(name)
        if op in ("STORE_FAST", "STORE_DEREF") and value is not _UNKNOWN:
            names[name] = value
            local.add(name)
        if value is not _UNKNOWN:
            yield value
        value = _UNKNOWN
        if op in ("LOAD_GLOBAL", "LOAD_DEREF") or ("LOAD_FAST" in op and name in local):
            value = names.get(name, _UNKNOWN)
        elif op == "IMPORT_NAME":
            value = sys.modules.get(name, _UNKNOWN)
        if name == "ag__":
            value = _AUTOGRAPH
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _read(inner, names, set(), outer & {*inner.co_freevars})


def _attribute(owner: Any, name: str) -> Any:
    """It runs no property. One of the user's is read as a method."""
    if isinstance(owner, ModuleType):
        return vars(owner).get(name, _UNKNOWN)
    found = inspect.getattr_static(owner, name, _UNKNOWN)
    if isinstance(found, staticmethod):
        return found.__func__
    if isinstance(found, property) and found.fget:
        return MethodType(found.fget, owner)
    is_method = isinstance(found, FunctionType) and found is getattr(type(owner), name, None)
    if is_method:
        return MethodType(found, owner)
    return _UNKNOWN if inspect.ismethoddescriptor(found) else found


def _summary(value: Any) -> Any:
    if isinstance(value, int | float | str | None):
        return repr(value) if isinstance(value, float) else value
    if isinstance(value, (np.random.Generator, *_NUMPY_GENERATORS)):
        return pickle.dumps(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, np.ndarray | np.generic) and value.nbytes <= _MOST_BYTES:
        return zlib.crc32(value.tobytes())
    return len(value) if isinstance(value, list | dict | set | deque) else None
