"""A paused run lends its workers to its forks, which could otherwise wait for ever.

It saves a checkpoint, and stays paused with no gang. At its next control, it recovers from there.
"""

from collections.abc import Collection, Iterator

from nbcluster.cluster.scheduler.attempt import Attempt
from nbcluster.cluster.scheduler.instructions import Instruction
from nbcluster.cluster.scheduler.live_run import LiveRun
from nbcluster.protocol import orders
from nbcluster.protocol.events import State, StateChanged


def forks_of(parent: LiveRun, runs: Collection[LiveRun]) -> Iterator[LiveRun]:
    for run in runs:
        if (origin := run.spec.origin) and origin.parent and origin.run == parent.id:
            yield run


def ask(runs: Collection[LiveRun]) -> list[Instruction]:
    todo: list[Instruction] = []
    for run in runs:
        attempt = run.attempt
        if run.state is not State.PAUSED or not attempt or attempt.regrouping or attempt.finished:
            continue
        waiting = [fork for fork in forks_of(run, runs) if fork.admitted is None]
        if waiting and run.spec.kept:
            why = "values that earlier cells left on them would be lost"
            text = f"{run.spec.name} cannot lend its workers: {why}. Stop it, or let it finish."
            todo += [instruction for fork in waiting for instruction in fork.say(text)]
        elif waiting:
            attempt.regrouping = "loan"
            todo += attempt.tell_leader(orders.Regroup(run.id, at_once=True))
    return todo


def is_due(run: LiveRun, attempt: Attempt) -> bool:
    """Its attempt is over. A control may have come since it was asked."""
    has_news = not run.checkpoint or len(run.controls) > run.checkpoint.controls
    is_saved = attempt.regrouping == "loan" and attempt.is_excused
    return is_saved and run.state is State.PAUSED and not has_news


def lend(run: LiveRun) -> list[Instruction]:
    run.attempt, run.gang, run.has_lent = None, [], True
    run.log("lends its workers to its fork")
    return run.say(
        f"{run.spec.name} has lent its workers to its fork. It takes them back when it is told to "
        "go on, and continues from its checkpoint."
    )


def is_out(run: LiveRun, runs: Collection[LiveRun]) -> bool:
    """They will come back, so it does not settle for fewer."""
    run.has_lent = run.has_lent and any(fork.gang for fork in forks_of(run, runs))
    return run.has_lent


def recall(run: LiveRun, now: float) -> list[Instruction]:
    if run.state is not State.PAUSED or run.attempt:
        return []
    run.lost_at = now
    return run.publish(StateChanged(State.RECOVERING), now)
