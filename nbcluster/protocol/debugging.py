"""Prompts, stacks and post mortems. No prompt's text, and no answer, is ever an event."""

import signal
from typing import Literal

from nbcluster.protocol.message import Message

PromptKind = Literal["input", "password", "debugger"]

# A trainer writes its stacks to this file in its folder at this signal, even with the GIL held.
# Few libraries take the signal, and a process that has no handler ignores it.
STACK_SIGNAL = getattr(signal, "SIGURG", signal.SIGINT)
STACK_LOG = "stacks.log"


class Prompt(Message, frozen=True):
    kind: PromptKind
    text: str
    # What a debugger has printed since its last prompt, unless that was rank 0's own output.
    output: str = ""


class Reply(Message, frozen=True):
    """A line, or why there is none."""

    # `eof` is the user's. After `unanswered`, a debugger lets the cell go on.
    kind: Literal["line", "eof", "stopped", "unanswered"]
    text: str = ""
    # The rank is to pass all later breakpoints.
    is_final: bool = False

    def __repr__(self) -> str:
        return f"<Reply: {self.kind}>"


class Asking(Message, frozen=True):
    """A rank waits at a prompt. It has one at a time."""

    run: str
    prompt: Prompt
    # Which call of `input` or `breakpoint` this is: the same on every rank, and in every attempt.
    call: str
    # The collectives that the rank has entered.
    count: int
    # A debugger's prompts so far, and the line at which it stands.
    turn: int = 0
    line: str = ""


class Answer(Message, frozen=True):
    run: str
    rank: int
    reply: Reply


class Locate(Message, frozen=True):
    """Report Located for each rank. A worker does so even if the trainer cannot."""

    run: str


class Located(Message, frozen=True):
    run: str
    # Follows "Rank 0" or "Ranks 0-3", as in "waiting for other ranks".
    status: str
    # The user's frames, and the library's frame in which they end.
    stack: str = ""
    innermost: str = ""


class Examine(Message, frozen=True):
    """For the debugger in a failed cell's frames."""

    run: str
    rank: int
    # `wait` only asks again for the last command's result.
    action: Literal["open", "command", "wait", "interrupt"]
    command: str = ""


class Examined(Message, frozen=True):
    run: str
    output: str = ""
    # None once the debugger has ended.
    prompt: Prompt | None = None
    # The command goes on.
    is_busy: bool = False
    # It has entered a collective, so its trainer is out of step with the gang's others.
    has_diverged: bool = False
    problem: str = ""


class Release(Message, frozen=True):
    """Drop the failed cell's frames."""

    run: str


# To a trainer, and from it.
DebuggingOrder = Answer | Locate | Examine | Release
DebuggingReport = Asking | Located | Examined
