"""Turns a click in the panel or the sidebar into a control."""

from collections.abc import Callable
from typing import Any

from nbcluster.client import options
from nbcluster.client.flags import whole_number
from nbcluster.client.run.handle import Run
from nbcluster.protocol.errors import ClusterError


def give_control(run: Run, click: dict[str, Any]) -> None:
    match click:
        case {"action": "pause" | "resume" | "step" | "stop" as action}:
            getattr(run, action)()
        case {"epochs": str(), "learning_rate": str()}:
            _set(run, click)


def epoch(typed: str) -> int:
    if not typed.isdecimal() or len(typed) > 12:
        raise ClusterError(f"The epoch must be a whole number, such as 3, not {typed!r}.")
    return int(typed)


def fork_fields(typed: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The epoch as the charts show it, and what the fork is to change."""
    values, faults = _read(typed)
    if faults:
        raise ClusterError(" ".join(faults))
    return epoch(typed["epoch"]), values | {"name": typed["name"] or None}


def _set(run: Run, typed: dict[str, Any]) -> None:
    """A bad field does not cost the user the other."""
    values, faults = _read(typed)
    if values:
        run.set(**values)
    if faults:
        raise ClusterError(" ".join(faults))


def _read(typed: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The good fields, and what is wrong with the others. An empty one is left as it was."""
    values: dict[str, Any] = {}
    faults = []
    for name, (number, check, rule) in _FIELDS.items():
        try:
            if typed[name]:
                values[name] = check(number(typed[name]))
        except (ValueError, ClusterError):
            faults.append(f"{rule}, not {typed[name]!r}.")
    return values, faults


_FIELDS: dict[str, tuple[Callable[[str], Any], Callable[[Any], Any], str]] = {
    "epochs": (
        int,
        lambda epochs: whole_number("epochs", epochs),
        "Epochs must be a whole number, such as 20",
    ),
    "learning_rate": (
        float,
        options.learning_rate,
        "The learning rate must be a number from 0 up, such as 1e-3",
    ),
}
