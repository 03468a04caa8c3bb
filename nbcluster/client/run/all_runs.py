"""Naming and stopping the runs of all who share a cluster."""

from collections import Counter
from collections.abc import Sequence

from nbcluster.client.connect.connection import Connection
from nbcluster.client.flags import suggestion
from nbcluster.client.options import plain_name
from nbcluster.client.tables import counted
from nbcluster.protocol.controls import Stop
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.summary import RunSummary

ID_CHARACTERS = 4
MOST_NAMED = 10
_LISTING = "`%cluster status --all` lists everyone's, and `%cluster stop --all` stops them."


def labels(runs: Sequence[RunSummary]) -> dict[str, str]:
    """USER/NAME by id. Notebooks under one login can have equal ones, which get @ID added."""
    uses = Counter((run.user, run.name) for run in runs)
    return {run.id: _spellings(run)[0 if uses[run.user, run.name] == 1 else 1] for run in runs}


def own_labels(runs: Sequence[RunSummary], user: str) -> dict[str, str]:
    """The same less USER/, for that user's runs."""
    own = labels([run for run in runs if run.user == user])
    return {run: label.removeprefix(f"{user}/") for run, label in own.items()}


def is_named(run: RunSummary, wanted: str) -> bool:
    return plain_name(wanted) in map(plain_name, _spellings(run))


def find_live(
    runs: Sequence[RunSummary], wanted: str, user: str, listing: str = _LISTING
) -> RunSummary:
    """Of another kernel: the run to stop, or else an ended one of that name."""
    named = [run for run in runs if plain_name(wanted) in _names_to_stop(run, user)]
    live = [run for run in named if not run.state.ended]
    label = labels(runs)
    if len(live) > 1:
        choices = ", ".join(label[run.id] for run in live[:MOST_NAMED])
        more = f" {listing}" if len(live) > MOST_NAMED else ""
        raise ClusterError(f"{len(live)} runs are named {wanted}. Say which: {choices}.{more}")
    if named:
        return (live or named)[-1]
    others = [run for run in runs if not run.state.ended]
    if alike := [label[run.id] for run in others if is_named(run, wanted)][:MOST_NAMED]:
        raise ClusterError(f"{wanted} needs its user's name. Others have: {', '.join(alike)}.")
    # A sweep, and not each of its trials.
    known = {label[run.id].rpartition(".")[0] if run.sweep else label[run.id] for run in others}
    hint = f"{suggestion(wanted, sorted(known))} " if 0 < len(known) <= MOST_NAMED else ""
    raise ClusterError(f"There is no run named {wanted!r}. {hint}{listing}")


def trials_of(runs: Sequence[RunSummary], wanted: str, user: str) -> list[RunSummary]:
    """Of the latest sweep of that name. Its trials are NAME.1, NAME.2 and so on."""
    trials = [
        run
        for run in runs
        if run.sweep
        and plain_name(wanted) in (name.rpartition(".")[0] for name in _names_to_stop(run, user))
    ]
    return [run for run in trials if run.sweep == trials[-1].sweep]


def stop(connection: Connection, run: RunSummary, by: str, *, with_sweep: bool = False) -> None:
    sender = "" if run.kernel == connection.kernel else by
    connection.control(run.id, Stop(with_sweep, sender))


def stop_named(connection: Connection, name: str, user: str, listing: str = _LISTING) -> str:
    """Stop another kernel's run or sweep, and say so. `listing` tells how to see the names."""
    runs = connection.summaries()
    if trials := trials_of(runs, name, user):
        stopped = stop_with_sweeps(connection, trials, user)
        return f"Stopping {counted(stopped, 'trial')} of {name}, which will begin no more."
    run = find_live(runs, name, user, listing)
    label = labels(runs)[run.id]
    if run.state.ended:
        return f"{label} has already ended."
    stop(connection, run, user)
    return f"Stopping {label}. Its results go to its own notebook."


def stop_with_sweeps(connection: Connection, runs: Sequence[RunSummary], by: str) -> int:
    """Returns how many were live. The line goes first, or it would start on the freed workers."""
    live = [run for run in runs if not run.state.ended]
    # A sweep may be between two trials.
    ended = {run.sweep: run for run in runs if run.sweep and run.state.ended}
    for run in (*ended.values(), *sorted(live, key=lambda run: -(run.place or 0))):
        stop(connection, run, by, with_sweep=True)
    return len(live)


def _names_to_stop(run: RunSummary, user: str) -> list[str]:
    """Everybody has a run-1, so a bare name reaches only what the user's dead kernel has left."""
    is_orphan = run.user == user and not run.kernel_is_connected
    return [plain_name(name) for name in _spellings(run)[: 4 if is_orphan else 2]]


def _spellings(run: RunSummary) -> tuple[str, str, str, str]:
    exact = f"{run.name}@{run.id[:ID_CHARACTERS]}"
    return f"{run.user}/{run.name}", f"{run.user}/{exact}", run.name, exact
