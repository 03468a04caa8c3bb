"""The one way to declare a flag: of a cell, a subcommand, a launcher or a terminal command.

`flag(...)` is the default of a dataclass's field or of a function's parameter. The parser, the
help and the completion are made from that. `machine_type` is `--machine-type` on a command line.
"""

import difflib
import inspect
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

from nbcluster.protocol.errors import ClusterError

# Takes the flag's name and typed text or a Python object. Returns it clean, or raises ClusterError.
Check = Callable[[str, Any], Any]

_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Flag:
    description: str
    metavar: str | None = None
    check: Check | None = None
    # A clean value, which the help shows. False makes it a switch, which takes no value.
    default: Any = None
    short: str | None = None
    # How a command line's parser reads the text, such as `int`, before any check.
    parse: Any = None
    choices: Sequence[str] = ()
    required: bool = False
    positional: bool = False
    # Both give a list: it may be given again, or may take several words at once.
    repeats: bool = False
    many: bool = False
    # What it means with no value, if it may have none.
    alone: Any = None

    def clean(self, name: str, value: Any) -> Any:
        if self.default is False and not isinstance(value, bool):
            raise ClusterError(f"{name} must be True or False, not {value!r}.")
        if self.choices and value not in self.choices:
            hint = suggestion(str(value), self.choices)
            raise ClusterError(f"{name} cannot be {value!r}. {hint}")
        return self.check(name, value) if self.check else value


def flag(
    description: str, metavar: str | None = None, check: Check | None = None, **more: Any
) -> Any:
    """The keywords are `Flag`'s."""
    declared = Flag(description, metavar, check, **more)
    return field(default=declared.default, metadata={"flag": declared})


def flags_of(owner: Any) -> dict[str, Flag]:
    """Of a dataclass or a function."""
    if is_dataclass(owner):
        found = {each.name: each for each in fields(owner)}
    else:
        found = {name: each.default for name, each in inspect.signature(owner).parameters.items()}
    return {name: each.metadata["flag"] for name, each in found.items() if isinstance(each, Field)}


def option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def cleaned(
    owner: Any, given: Mapping[str, Any], label: Callable[[str], str] = option
) -> dict[str, Any]:
    """The flags that are given and not None. `label` is how an error names one."""
    declared, values = flags_of(owner), {}
    for name in given.keys() - declared.keys():
        raise ClusterError(f"There is no flag {name!r}. {suggestion(name, declared)}")
    for name, each in declared.items():
        shown = name if each.positional else label(name)
        if given.get(name) is not None:
            values[name] = each.clean(shown, given[name])
        elif each.required:
            raise ClusterError(f"{shown} is needed: {each.description}.")
    return values


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def text(name: str, value: Any) -> str:
    """One line that is not empty."""
    if isinstance(value, os.PathLike | int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ClusterError(f"{name} must be one line of text, not {value!r}.")
    return value.strip()


def texts(name: str, value: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(text(name, each) for each in listed)


def matching(pattern: str, what: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        typed = text(name, value)
        if len(typed) > 512 or not re.fullmatch(pattern, typed, re.ASCII):
            raise ClusterError(f"{name} must be {what}, not {typed[:80]!r}.")
        return typed

    return check


def whole_number(name: str, value: Any, lowest: int = 1, highest: int = _INT32) -> int:
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or not lowest <= value <= highest:
        # A bound that is only the machine's is named only to those who pass it.
        matters = highest < _INT32 or (is_whole and value > highest)
        upper = f"to {highest}" if matters else "up"
        raise ClusterError(f"{name} must be a whole number from {lowest} {upper}, not {value!r}.")
    return int(value)


def count(name: str, value: Any, lowest: int = 1) -> int:
    """A whole number, also as text."""
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        value = int(value)
    return whole_number(name, value, lowest)


def port_number(name: str, value: Any) -> int:
    if (port := count(name, value)) >= 2**16:
        raise ClusterError(f"{name} must be a port from 1 to 65535, not {value!r}.")
    return port
