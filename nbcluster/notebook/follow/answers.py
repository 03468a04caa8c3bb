"""A run's answers to the controls that a subcommand gives it."""

import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from nbcluster.client.run.tracker import RunTracker
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Applied, Event, Refused, State, StateChanged

# A run answers at its next step. A subcommand does not wait for a slower one.
ANSWER_SECONDS = 2.0

_raised: WeakKeyDictionary[RunTracker, list[Refused]] = WeakKeyDictionary()


def report_answer(
    run: RunTracker, control: Callable[[], None], *, state: State | None = None, marks: int = 1
) -> None:
    """Give a control and print what came of it: a change to `state`, or else `marks` marks."""

    def is_answer(event: Event) -> bool:
        done = event == StateChanged(state) if state else isinstance(event, Applied)
        return done or isinstance(event, Refused)

    seen = len(run.events_from(0))
    control()
    deadline = time.monotonic() + ANSWER_SECONDS
    answers: list[Event] = []
    while len(answers) < marks and (left := deadline - time.monotonic()) > 0:
        ended = run.state.ended
        events = run.events_from(seen, 0 if ended else left)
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


def was_raised(refusal: Refused) -> bool:
    """Whether a subcommand has already told the user of this very one."""
    return any(refusal is said for raised in list(_raised.values()) for said in raised)
