"""Naming and stopping the runs of all who share a cluster."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from nbcluster.client.connection import Connection
from nbcluster.client.options import suggestion
from nbcluster.protocol.commands import Stop
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.summary import RunSummary

ID_CHARACTERS = 4
MOST_NAMED = 10


def labels(runs: Sequence[RunSummary]) -> dict[str, str]:
    """USER/NAME by id. Notebooks under one login can have equal ones, which get @ID added."""
    uses = Counter((run.user, run.name) for run in runs)
    return {run.id: _spellings(run)[1 if uses[run.user, run.name] == 1 else 2] for run in runs}


def find_live(runs: Sequence[RunSummary], wanted: str, user: str) -> RunSummary:
    """The run to stop, or else an ended one of that name. A bare name is first `user`'s own."""
    named = [run for run in runs if _plain(wanted) in map(_plain, _spellings(run))]
    named = [run for run in named if run.user == user] or named
    live = [run for run in named if not run.state.ended]
    label = labels(runs)
    if len(live) > 1:
        choices = ", ".join(label[run.id] for run in live[:MOST_NAMED])
        more = ", and more in `%cluster status --all`" if len(live) > MOST_NAMED else ""
        raise ClusterError(f"{len(live)} runs are named {wanted}. Say which: {choices}{more}.")
    if not named:
        others = [label[run.id] for run in runs if not run.state.ended]
        hint = suggestion(wanted, others) if 0 < len(others) <= MOST_NAMED else ""
        hint = hint or "`%cluster status --all` lists everyone's."
        raise ClusterError(f"There is no run named {wanted!r}. {hint}")
    return (live or named)[-1]


def stop_all(connection: Connection, by: str) -> int:
    """Returns how many there were. The line goes first, or it would start on the freed workers."""
    live = [run for run in connection.summaries() if not run.state.ended]
    for run in sorted(live, key=lambda run: -(run.place or 0)):
        sender = "" if run.kernel == connection.kernel else by
        connection.command(run.id, Stop(everything=True, by=sender))
    return len(live)


def _spellings(run: RunSummary) -> tuple[str, str, str]:
    full = f"{run.user}/{run.name}"
    return run.name, full, f"{full}@{run.id[:ID_CHARACTERS]}"


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))
