"""This notebook's runs in progress that its subcommands no longer reach."""

import shlex

from nbcluster.client.connecting import open_sessions
from nbcluster.client.session import Session

MOST_NAMED = 5


def runs_out_of_sight(session: Session) -> list[str]:
    """A line for each other user name or cluster that has some."""
    places: dict[tuple[str, str], dict[str, str]] = {}
    for earlier in open_sessions():
        for run in [] if earlier is session else list(earlier.runs):
            if not run.state.ended:
                places.setdefault((earlier.user, earlier.connection.address), {})[run.id] = run.name
    here = session.connection.address
    for held in session.held_runs():
        if held.notebook == session.notebook and held.user != session.user and not held.state.ended:
            places.setdefault((held.user, here), {})[held.id] = held.name
    lines = []
    for (user, address), names in places.items():
        where, there = ("", "") if address == here else (f" on {address}", " there")
        lines.append(
            f"This notebook still has {_listed(list(names.values()))} in progress as {user}"
            f"{where}. To get back, connect{there} with `--user {shlex.quote(user)}`, then "
            "`%cluster attach`."
        )
    return lines


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(names[:MOST_NAMED]) + more
