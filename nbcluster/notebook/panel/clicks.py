"""Turns a click in the panel or the sidebar into a control."""

from typing import Any

from nbcluster.client.run.handle import Run
from nbcluster.protocol.errors import ClusterError


def give_control(run: Run, click: dict[str, Any]) -> None:
    match click:
        case {"action": "pause" | "resume" | "step" | "stop" as action}:
            getattr(run, action)()
        case {"epochs": str(epochs), "learning_rate": str(rate)}:
            run.set(
                epochs=_parse(epochs, int, "Epochs must be a whole number"),
                learning_rate=_parse(rate, float, "The learning rate must be a number"),
            )


def _parse(text: str, number: type[int] | type[float], rule: str) -> Any:
    """A field's value, or None for a field left as it was."""
    try:
        return number(text) if text else None
    except ValueError:
        raise ClusterError(f"{rule}, not {text!r}.") from None
