"""How a later kernel gets back to a run, for a view that has lost its own kernel to offer."""

import shlex

from nbcluster.client.run.all_runs import ID_CHARACTERS
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session


def rejoin_cell(session: Session, run: RunTracker | None = None) -> str:
    """The cell that attaches to `run`, or lists the runs. Empty if they end with this kernel."""
    if session.nodes:
        return ""
    last = ["attach", f"{run.name}@{run.id[:ID_CHARACTERS]}"] if run else ["runs"]
    connect = ["connect", session.target, "--user", session.user]
    if not _is_literal(last):
        last = ["runs"]
    return "\n".join(
        f"%cluster {shlex.join(line)}" for line in (connect, last) if _is_literal(line)
    )


def _is_literal(words: list[str]) -> bool:
    """In a magic's line, IPython would evaluate these as Python."""
    return all(word.isprintable() and not set(word) & set("{}$") for word in words)
