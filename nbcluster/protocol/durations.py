"""Lengths of time, as people type and read them."""

import numbers
import re
from datetime import timedelta
from typing import Any

from nbcluster.protocol.errors import ClusterError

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
