"""Controls as a person gives them, by button or by subcommand, and the run's answers."""

import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from nbcluster.client.run.handle import Run
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Applied, Event, Refused, State, StateChanged

# A run answers at its next step. A subcommand does not wait for a slower one.
ANSWER_SECONDS = 2.0

_raised: WeakKeyDictionary[Run, list[Refused]] = WeakKeyDictionary()


class Controls(Protocol):
    """What the panel asks of a run. Each returns at once, or raises `ClusterError`."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def step(self) -> None: ...
    def stop(self) -> None: ...
    def set(self, epochs: int | None = None, learning_rate: float | None = None) -> None: ...
    def logs(self, rank: int = 0) -> str: ...


def apply_request(run: Controls, request: dict[str, Any]) -> None:
    """Carry out a click in the panel or the sidebar."""
    match request:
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


def steer_and_report(
    run: Run, control: Callable[[], None], *, state: State | None = None, marks: int = 1
) -> None:
    """Give a control and print what came of it: a change to `state`, or else `marks` marks."""

    def is_answer(event: Event) -> bool:
        done = event == StateChanged(state) if state else isinstance(event, Applied)
        return done or isinstance(event, Refused)

    seen = len(run._events_from(0))
    control()
    deadline = time.monotonic() + ANSWER_SECONDS
    answers: list[Event] = []
    while len(answers) < marks and (left := deadline - time.monotonic()) > 0:
        ended = run.state.ended
        events = run._events_from(seen, 0 if ended else left)
        seen += len(events)
        answers += filter(is_answer, events)
        if ended:
            break

    done = [event.label for event in answers if isinstance(event, Applied)]
    done += [event.state for event in answers if isinstance(event, StateChanged)]
    if done:
        print(f"{run.name}: {', '.join(done)}.")
    if refusals := [event for event in answers if isinstance(event, Refused)]:
        _raised.setdefault(run, []).extend(refusals)
        raise ClusterError(" ".join(event.reason for event in refusals))
    if not done:
        later = "has ended" if run.state.ended else "will apply it when its training loop next can"
        print(f"{run.name} {later}.")


def unsaid_reasons(run: Run, refusals: Iterable[Refused]) -> list[str]:
    """The reasons that no subcommand has raised."""
    raised = _raised.get(run, [])
    return [event.reason for event in refusals if not any(event is said for said in raised)]
