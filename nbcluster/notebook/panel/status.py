"""Everything that the panel shows about a run, other than its curves."""

import math
import shlex
import statistics
from collections.abc import Mapping
from typing import Any

import msgspec

from nbcluster.client.run.record import RunRecord
from nbcluster.notebook.panel.step_time import advice, step_time
from nbcluster.protocol.errors import cause_of
from nbcluster.protocol.events import Progress, RankStatus, State

# A rank is a straggler below this share of the other ranks' median speed.
STRAGGLER_SHARE = 0.7
MAX_MARKS = 200
MAX_FAILURE_CHARACTERS = 300


def describe(record: RunRecord) -> dict[str, Any]:
    times = step_time(record.progress, record.ranks)
    status = {
        "name": record.name,
        "state": record.shown_state,
        "progress": record.progress if record.progress != Progress() else None,
        "queued": record.queued if record.state is State.QUEUED else None,
        "ranks": [record.ranks[rank] for rank in sorted(record.ranks)],
        "stragglers": stragglers(record.ranks),
        "step_time": times._asdict() if times else None,
        "advice": advice(record.progress, record.ranks),
        "marks": record.marks[-MAX_MARKS:],
        "failure": failure_line(record),
        # A background run's notices are otherwise not said until the next cell.
        "recovery": " ".join(record.recovery),
        "prompt": prompt_line(record),
    }
    # The round trip turns NaN into null; Jupyter's own encoder would refuse it.
    return msgspec.json.decode(msgspec.json.encode(status), type=dict[str, Any])


def stragglers(ranks: Mapping[int, RankStatus]) -> list[int]:
    speeds = {
        rank: status.samples_per_second
        for rank, status in ranks.items()
        if status.samples_per_second and math.isfinite(status.samples_per_second)
    }
    if len(speeds) < 2:
        return []
    # Dropping any one slow rank leaves the same median, so drop the slowest.
    usual = statistics.median(sorted(speeds.values())[1:])
    return sorted(rank for rank, speed in speeds.items() if speed < STRAGGLER_SHARE * usual)


def headline(record: RunRecord, *, is_followed: bool = False) -> str:
    """The line that a closed panel leaves behind."""
    unended = "was in progress" if is_followed else "detached"
    parts = [f"{record.name}: {record.shown_state if record.state.ended else unended}"]
    if epochs := record.progress.completed_epochs:
        parts.append(f"{epochs:,} epoch{'s' * (epochs != 1)}")
    if ranks := len(record.ranks):
        parts.append(f"{ranks} rank{'s' * (ranks != 1)}")
    return " · ".join(parts)


def prompt_line(record: RunRecord) -> str:
    if not (asked := record.asked):
        return ""
    what = f"in the debugger, on rank {asked.rank}" if asked.kind == "debugger" else "for an answer"
    attach = f"`%cluster attach {shlex.quote(record.name)}`"
    return f"It waits {what}. If no cell shows the prompt, {attach} does."


def failure_line(record: RunRecord) -> str:
    if not (record.outcome and (failure := record.outcome.failure)):
        return ""
    # The cell shows the whole traceback below the panel.
    return cause_of(failure).partition("\n")[0][:MAX_FAILURE_CHARACTERS]
