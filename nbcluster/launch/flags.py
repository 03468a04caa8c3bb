"""Declaring a launcher's flags once, for both `%cluster start` and `nbcluster.start`.

A check takes the flag's name and a value, either typed text or a Python object, and returns the
clean value or raises `ClusterError`.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbcluster.client.options import whole_number
from nbcluster.protocol.errors import ClusterError

Check = Callable[[str, Any], Any]


def text(name: str, value: Any) -> str:
    """One line that is not empty."""
    if isinstance(value, os.PathLike | int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not value.strip() or not value.strip().isprintable():
        raise ClusterError(f"{name} must be one line of text, not {value!r}.")
    return value.strip()


def texts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(
        text(name, each) for each in (value if isinstance(value, list | tuple) else [value])
    )


def count(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        value = int(value)
    return whole_number(name, value, lowest)


def count_from_zero(name: str, value: Any) -> int:
    return count(name, value, lowest=0)


def port_number(name: str, value: Any) -> int:
    if (port := count(name, value)) >= 2**16:
        raise ClusterError(f"{name} must be a port from 1 to 65535, not {value!r}.")
    return port


def switch(name: str, value: Any) -> bool:
    """A flag that takes no value."""
    if not isinstance(value, bool):
        raise ClusterError(f"{name} must be True or False, not {value!r}.")
    return value


@dataclass(frozen=True)
class Flag:
    description: str
    metavar: str | None
    check: Check
    required: bool
    positional: bool
    repeats: bool


def flag(
    description: str,
    metavar: str | None = None,
    check: Check = text,
    *,
    default: Any = None,
    required: bool = False,
    positional: bool = False,
    repeats: bool = False,
) -> Any:
    """A field of a `Launcher`. `machine_type` is `--machine-type` in the magic.

    `default` is a clean value, and the help shows it. A `positional` flag, or one that `repeats`,
    gives its check a list. One checked by `switch` is False by default.
    """
    declared = Flag(description, metavar, check, required, positional, repeats)
    return field(default=False if check is switch else default, metadata={"flag": declared})
