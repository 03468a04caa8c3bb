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


def _set(run: Run, typed: dict[str, Any]) -> None:
    """A bad field does not cost the user the other. An empty one is left as it was."""
    values: dict[str, Any] = {}
    faults = []
    for name, (number, check, rule) in _FIELDS.items():
        try:
            if typed[name]:
                values[name] = check(number(typed[name]))
        except (ValueError, ClusterError):
            faults.append(f"{rule}, not {typed[name]!r}.")
    if values:
        run.set(**values)
    if faults:
        raise ClusterError(" ".join(faults))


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
