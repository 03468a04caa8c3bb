"""Coefficients that may switch a term of the loss on later, as in a warm-up from zero.

While one is zero or tiny, the split check cannot see whether its term splits. So the check is
repeated with the coefficient raised.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from operator import setitem
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import keras

from nbcluster.trainer.core.tracebacks import is_users_function
from nbcluster.trainer.keras.python_state import closure

# Not one, which would hide the other term of `(1 - beta) * a + beta * b`.
_RAISED = 0.37
# A variable is there to be changed. A plain number this small may well be an epsilon.
_SMALL_VARIABLE = 0.1
_MOST_ITEMS = 64


class Coefficient(NamedTuple):
    name: str
    value: float
    assign: Callable[[float], object]

    @property
    def may_be_an_index(self) -> bool:
        return isinstance(self.value, int)


@contextlib.contextmanager
def raised(coefficients: Iterable[Coefficient]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for each in coefficients:
            stack.callback(each.assign, each.value)
            each.assign(_RAISED)
        yield


def find(model: Any, *, runs_python: bool) -> list[Coefficient]:
    """Those that the user's layers, losses and steps name. A plain number can change only if each
    step `runs_python`."""
    found: dict[object, Coefficient] = {}
    # A user's object may refuse to be read. What came before it still counts.
    with contextlib.suppress(Exception):
        for scope, name in _named([*model._flatten_layers(), *keras.tree.flatten(model.loss)]):
            if _is_scalar_variable(value := scope[name]):
                assign = getattr(value, "assign", None) or value.fill_
                if abs(number := float(keras.ops.convert_to_numpy(value))) < _SMALL_VARIABLE:
                    found.setdefault(id(value), Coefficient(name, number, assign))
            elif runs_python and type(value) in (int, float) and value == 0:
                assign = functools.partial(setitem, scope, name)
                found.setdefault((id(scope), name), Coefficient(name, value, assign))
    return list(found.values())


def _is_scalar_variable(value: Any) -> bool:
    """Of Keras, TensorFlow or PyTorch."""
    if not any(hasattr(type(value), method) for method in ("assign", "fill_")):
        return False
    is_trained = getattr(value, "trainable", getattr(value, "requires_grad", True))
    return not is_trained and not len(value.shape) and "float" in str(value.dtype)


def _named(roots: list[Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each variable, attribute and item that the user's code names, with the dict that holds it."""
    waiting, seen = [(root, frozenset[str]()) for root in roots], dict[object, Any]()
    while waiting:
        value, names = waiting.pop()
        if (key := (id(value), names)) in seen:
            continue
        seen[key] = value
        # Such as a `Lambda`, the loss around a function, and a decorator.
        wrappers = vars(value) if callable(value) and hasattr(value, "__dict__") else {}
        waiting += [
            (wrappers[n], names) for n in ("function", "fn", "__wrapped__") if n in wrappers
        ]
        scopes: list[dict[str, Any]] = []
        if is_users_function(value):
            names = _names_in(value.__code__)
            scopes = [value.__globals__, _closure(value)]
        elif methods := _users_methods(type(value)):
            names = names.union(*(_names_in(method.__code__) for method in methods))
            waiting += [(method, frozenset()) for method in methods]
            scopes = [getattr(value, "__dict__", {})]
        elif isinstance(value, SimpleNamespace) or type(value).__module__ == "__main__":
            scopes = [getattr(value, "__dict__", {})]
        elif isinstance(value, dict) and len(value) <= _MOST_ITEMS:
            scopes = [value]
        for scope in scopes:
            for name in sorted(names & scope.keys()):
                yield scope, name
                waiting.append((scope[name], names))


def _users_methods(kind: type) -> list[Any]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    functions = (getattr(member, "__dict__", {}).get("__wrapped__", member) for member in members)
    # A constructor names all that it stores, whether a step uses it or not.
    return [f for f in functions if is_users_function(f) and f.__name__ != "__init__"]


def _names_in(code: CodeType) -> frozenset[str]:
    keys = (each for each in code.co_consts if isinstance(each, str))
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset([*code.co_names, *code.co_freevars, *keys]).union(*inner)


def _closure(function: FunctionType) -> dict[str, Any]:
    """Without its plain numbers, which could not be set through this dict."""
    return {n: v for n, v in closure(function).items() if not isinstance(v, int | float)}
