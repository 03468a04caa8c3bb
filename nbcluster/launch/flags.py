"""Declaring a launcher's flags once, for both `%cluster start` and `nbcluster.start`.

A check takes the flag's name and a value, either typed text or a Python object, and returns the
clean value or raises `ClusterError`.
"""

import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from nbcluster.client.options import whole_number
from nbcluster.protocol.errors import ClusterError

Check = Callable[[str, Any], Any]

MINUTE, HOUR, DAY = 60, 3600, 86400
LONGEST_TIME = 365 * DAY
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
}
_AMOUNT = r"(\d{1,9}(?:\.\d{1,9})?) ?([a-z]+) ?"
_CLOCK = r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]?\d):([0-5]?\d)"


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


def duration(name: str, value: Any) -> int:
    """Whole seconds, from `90m`, `1h30m`, `2 days`, Slurm's `1-12:00:00`, or a timedelta."""
    typed = " ".join(str(value).lower().split())
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif clock := re.fullmatch(_CLOCK, typed):
        parts = zip(clock.groups("0"), (DAY, HOUR, MINUTE, 1), strict=True)
        seconds = sum(int(amount) * unit for amount, unit in parts)
    elif re.fullmatch(f"(?:{_AMOUNT})+", typed) and all(
        unit in _UNITS for _, unit in re.findall(_AMOUNT, typed)
    ):
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, typed))
    else:
        # Slurm reads 30 as minutes and 1:30 as 90 seconds; Dask and most people do not.
        is_bare = isinstance(value, numbers.Real) or re.fullmatch(r"[\d.:-]+", typed)
        problem = "does not say its unit" if is_bare else "is not a length of time"
        raise ClusterError(f"{name} {value!r} {problem}. Write, say, 30m, 1h30m, 2d or 01:30:00.")
    if not 1 <= seconds <= LONGEST_TIME:
        raise ClusterError(f"{name} must be from 1s to {spell(LONGEST_TIME)}, not {value!r}.")
    return round(seconds)


def spell(seconds: int) -> str:
    """As `duration` reads it: 5400 is 1h30m."""
    spelled = ""
    for letter in "dhms":
        amount, seconds = divmod(seconds, _UNITS[letter])
        spelled += f"{amount}{letter}" if amount else ""
    return spelled or "0s"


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
