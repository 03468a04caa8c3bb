"""Which of the ranks' prompts the user sees, and which ranks each answer goes to.

A debugger runs on every rank that comes to its breakpoint. One rank leads, and the others get the
same commands for as long as they stand at the same line, so that they stay alike.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from nbcluster.cluster.scheduler.attempt import Attempt
from nbcluster.cluster.scheduler.failures import blame
from nbcluster.cluster.scheduler.instructions import Instruction, Publish, Send
from nbcluster.protocol import events
from nbcluster.protocol.debugging import Answer, Asking, Prompt, Reply
from nbcluster.protocol.durations import spell
from nbcluster.protocol.spec import RunSpec

# For the leading rank to come to the same prompt, if nothing shows that it never will.
LEADER_SECONDS = 10
_LET_GO = Reply("unanswered")


class _Key(NamedTuple):
    call: str
    leader: int
    turn: int
    line: str


@dataclass
class _Question:
    number: int
    key: _Key
    prompt: Prompt
    since: float


@dataclass
class _Ranks:
    """What holds for one attempt."""

    attempt: int = 0
    # Those at a prompt, and since when.
    asking: dict[int, tuple[Asking, float]] = field(default_factory=dict)
    # Who leads a debugger: by its call and the collectives before it, and by a rank and its call.
    leaders: dict[tuple[str, int], int] = field(default_factory=dict)
    followed: dict[tuple[int, str], int] = field(default_factory=dict)
    # The last turn that a leader has come to, by the leader and its call.
    turns: dict[tuple[int, str], int] = field(default_factory=dict)


class Prompts:
    """One run's. Answers are kept in memory, for slower ranks and later attempts, until its end."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._ranks = spec, _Ranks()
        self._replies: dict[_Key, Reply] = {}
        self._open: _Question | None = None
        self._asked, self._answered_at = 0, 0.0
        self._is_stopped = False
        self._unsaid: list[str] = []
        # Why nobody will answer.
        self._refusal = ""
        if spec.sweep:
            self._refusal = "A sweep's trials have no prompt."
        elif not spec.can_prompt:
            self._refusal = "Only a %%cluster cell has a prompt."

    def open_for(self, now: float) -> float:
        return now - self._open.since if self._open else 0

    def is_holding(self, attempt: Attempt) -> bool:
        """Whether some rank waits for the user, or for its turn to ask."""
        return bool(self._of(attempt).asking.keys() - attempt.finished.keys())

    def prompt(self, number: int) -> Prompt | None:
        return self._open.prompt if self._open and self._open.number == number else None

    def note(self, attempt: Attempt, rank: int, asking: Asking, now: float) -> None:
        self._of(attempt).asking[rank] = asking, now

    def answer(self, number: int | None, reply: Reply, now: float) -> list[Instruction]:
        """`unanswered` also holds for all later prompts, and may come ahead of the first."""
        if reply.kind == "unanswered":
            self._refusal = self._refusal or reply.text
            return self._close(None, now)
        return self._close(reply, now) if self._open and self._open.number == number else []

    def stop(self, now: float) -> list[Instruction]:
        """Breakpoints no longer hold it. A later `input` is asked, since the cell is to finish."""
        self._is_stopped = True
        is_input = self._open and self._open.key.line == ""
        return self._close(Reply("stopped", is_final=True) if is_input else None, now)

    def forget(self) -> None:
        self._replies, self._ranks, self._open = {}, _Ranks(), None

    def take_notices(self) -> list[str]:
        notices, self._unsaid = self._unsaid, []
        return notices

    def settle(self, attempt: Attempt | None, now: float) -> list[Instruction]:
        """Answer the ranks that can be answered, and put the next question."""
        todo: list[Instruction] = []
        if self.open_for(now) > (limit := self._spec.limits.prompt_seconds):
            reason = f"None came within {spell(round(limit))} (nbcluster.prompt-timeout)."
            todo += self.answer(None, Reply("unanswered", reason), now)
        if attempt is None or attempt.is_aborted or blame(attempt.finished):
            return todo
        ranks = self._of(attempt)
        for rank in sorted(ranks.asking.keys() - attempt.finished.keys()):
            asking, _ = ranks.asking[rank]
            found = self._decide(attempt, rank, asking, now)
            if isinstance(found, Reply):
                del ranks.asking[rank]
                answer = Answer(self._spec.id, rank, found)
                todo.append(Send(attempt.placements[rank].worker, answer))
            elif found and not self._open:
                self._asked += 1
                self._open = _Question(self._asked, found, asking.prompt, now)
                asked = events.Asked(self._asked, rank, asking.prompt.kind)
                todo.append(Publish(self._spec.id, asked))
        return todo

    def _decide(
        self, attempt: Attempt, rank: int, asking: Asking, now: float
    ) -> Reply | _Key | None:
        """The rank's reply, or the question to put for it, or None if it is to wait."""
        is_debugger = bool(asking.line)
        leader = self._leader(attempt, rank, asking, now) if is_debugger else 0
        key = None if leader is None else _Key(asking.call, leader, asking.turn, asking.line)
        if key in self._replies:
            return self._replies[key]
        if self._refusal or (is_debugger and self._is_stopped):
            if is_debugger and self._refusal:
                self._unsaid.append(
                    f"The debugger got no answer, so the cell goes on, past all of its "
                    f"breakpoints. {self._refusal}"
                )
            return Reply("unanswered", self._refusal, is_final=True)
        if leader is None or leader == rank:
            return key
        if not is_debugger:
            return key if self._has_passed(attempt, 0, rank, now) else None
        if self._open and self._open.key == key:
            return None
        is_elsewhere = self._ranks.turns.get((leader, asking.call), -1) >= asking.turn
        theirs, _ = self._ranks.asking.get(leader, (None, 0))
        if theirs and key == _Key(theirs.call, leader, theirs.turn, theirs.line):
            return None
        if is_elsewhere or self._has_passed(attempt, leader, rank, now):
            self._unsaid.append(
                f"Some ranks have taken another path than rank {leader}. They go on to the next "
                "breakpoint, and commands no longer reach them."
            )
            return _LET_GO
        return None

    def _leader(self, attempt: Attempt, rank: int, asking: Asking, now: float) -> int | None:
        """Rank 0, unless it does not come to this breakpoint. None while that is unknown."""
        ranks, own, meeting = self._ranks, (rank, asking.call), (asking.call, asking.count)
        if own not in ranks.followed:
            is_first = meeting not in ranks.leaders
            if rank == 0 or (is_first and self._has_passed(attempt, 0, rank, now)):
                ranks.leaders[meeting] = rank
            if meeting not in ranks.leaders:
                return None
            ranks.followed[own] = ranks.leaders[meeting]
        if ranks.followed[own] == rank:
            ranks.turns[own] = asking.turn
        return ranks.followed[own]

    def _has_passed(self, attempt: Attempt, leader: int, rank: int, now: float) -> bool:
        """Whether the leader will not come to the prompt at which a rank waits."""
        asking, since = self._ranks.asking[rank]
        waiting = attempt.waiting.get(leader)
        if leader in attempt.finished or (waiting and waiting.count > asking.count):
            return True
        return not self._open and now - max(since, self._answered_at) > LEADER_SECONDS

    def _close(self, reply: Reply | None, now: float) -> list[Instruction]:
        question, self._open = self._open, None
        if question is None:
            return []
        if reply:
            self._replies[question.key] = reply
        self._answered_at = now
        return [Publish(self._spec.id, events.Answered(question.number))]

    def _of(self, attempt: Attempt) -> _Ranks:
        if self._ranks.attempt != attempt.number:
            self._ranks = _Ranks(attempt.number)
        return self._ranks
