"""The subcommands that show where a run is, and why it failed."""

import contextlib
import sys
from functools import partial

from IPython.core.interactiveshell import InteractiveShell

from nbcluster.client.connect.connection import Connection
from nbcluster.client.flags import flag, whole_number
from nbcluster.client.run.tracker import RunTracker
from nbcluster.client.session import Session
from nbcluster.notebook.follow import prompts
from nbcluster.notebook.magics.clusters import connected
from nbcluster.notebook.magics.runs import RUN
from nbcluster.protocol.debugging import Examine, Examined
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import State


def stack(shell: InteractiveShell, run: str | None = RUN) -> None:
    """Show where each rank of a run is now."""
    session = connected()
    found = session.find_run(run) if run else _latest(session, live=True)
    stacks = "" if found.state.ended else session.connection.stacks(found.id)
    if stacks:
        print(f"{found.name} is {'waiting for an answer' if found.record.asked else found.state}.")
        print(stacks)
    elif found.state.ended:
        advice = " `%cluster debug` opens it." if found.record.shown_state == State.FAILED else ""
        print(f"{found.name} has ended: it {found.record.shown_state}.{advice}")
    else:
        print(f"{found.name} is {found.state}, and has no ranks now.")


def debug(
    shell: InteractiveShell,
    run: str | None = flag("default: the latest that failed", "RUN", positional=True),
    rank: int | None = flag("default: the first that failed", "R", parse=int),
) -> None:
    """Open a debugger where a cell raised its exception."""
    session = connected()
    found = session.find_run(run) if run else _latest(session, live=False)
    if found.record.asked:
        raise ClusterError(
            f"{found.name} waits at a prompt. `%cluster attach {found.name}` has it."
        )
    if not (failure := found.record.outcome and found.record.outcome.failure):
        how = f"has {found.state}" if found.state.ended else f"is {found.state}"
        raise ClusterError(
            f"{found.name} has not failed: it {how}. To stop in a cell, call `breakpoint()` there."
        )
    rank = min(failure.ranks, default=0) if rank is None else rank
    whole_number("--rank", rank, lowest=0, highest=found.most_ranks - 1)
    if not prompts.takes_input(shell):
        raise ClusterError("`%cluster debug` needs a front end that takes input.")

    examine = partial(_examine, session.connection, found)
    result = examine(Examine(found.id, rank, "open"))
    while result.prompt:
        if (reply := prompts.read(shell, result.prompt, rank)).kind != "line":
            return
        result = examine(Examine(found.id, rank, "command", reply.text))


def _latest(session: Session, *, live: bool) -> RunTracker:
    """The latest that is in progress, or that has failed; or else the latest of all."""
    fitting = [r for r in session.runs if (not r.state.ended if live else r.state is State.FAILED)]
    return fitting[-1] if fitting else session.find_run(None)


def _examine(connection: Connection, run: RunTracker, order: Examine) -> Examined:
    """An interrupt goes to the command. A second one leaves the debugger."""
    try:
        result = _result(connection, order)
    except KeyboardInterrupt:
        with contextlib.suppress(ClusterError):
            connection.examine(Examine(run.id, order.rank, "interrupt"))
        result = _result(connection, Examine(run.id, order.rank, "wait"))
    if result.problem:
        raise ClusterError(f"Rank {order.rank} of {run.name} cannot be debugged: {result.problem}.")
    sys.stdout.write(result.output)
    sys.stdout.flush()
    return result


def _result(connection: Connection, order: Examine) -> Examined:
    while (result := connection.examine(order)).is_busy:
        order = Examine(order.run, order.rank, "wait")
    return result
