"""What becomes of a run when its attempt is in trouble, and what the user is told."""

from dask.utils import format_time
from msgspec.structs import replace

from nbcluster.cluster import logs
from nbcluster.cluster.scheduler import stacks
from nbcluster.cluster.scheduler.attempt import Attempt
from nbcluster.cluster.scheduler.failures import blame, deadlock, root_cause, straggler
from nbcluster.cluster.scheduler.instructions import Instruction
from nbcluster.cluster.scheduler.live_run import LiveRun
from nbcluster.protocol import events, orders
from nbcluster.protocol.debugging import Asking, Located
from nbcluster.protocol.events import State
from nbcluster.protocol.spec import Failure, Outcome


def goes_on(run: LiveRun, attempt: Attempt) -> bool:
    """Whether another gang is to follow this one. The cell's own exception is never retried."""
    cause = blame(attempt.finished)
    if run.verdict or cause is None:
        return False
    if cause == "cell":
        return run.grown_from is not None
    return attempt.is_excused or run.restarts < run.spec.max_restarts


def after_a_rank(run: LiveRun, attempt: Attempt, now: float, grace: float) -> list[Instruction]:
    """One rank has finished, and others have not."""
    cause = blame(attempt.finished)
    if cause is None:
        return watch_waits(run, attempt, now)
    if attempt.is_aborted:
        return []
    if cause == "loss" and goes_on(run, attempt):
        return attempt.abort()
    # An echo can come before its cause, and other ranks may be about to raise the same error.
    attempt.end_by(now + grace)
    return []


def note_whereabouts(
    run: LiveRun, attempt: Attempt, rank: int, report: orders.Whereabouts, now: float
) -> list[Instruction]:
    match report:
        case Asking():
            run.prompts.note(attempt, rank, report, now)
        case Located():
            attempt.located[rank] = report
            if attempt.deadlock:
                run.verdict = Outcome(failure=_adding(attempt.deadlock, stacks.describe(attempt)))
        case orders.Waiting():
            attempt.waiting[rank] = report
    return watch_waits(run, attempt, now)


def when_due(run: LiveRun, now: float) -> list[Instruction]:
    attempt, todo = run.attempt, run.settle_prompts(now)
    if attempt and attempt.deadline is not None and now >= attempt.deadline:
        todo += attempt.abort(salvage=not (goes_on(run, attempt) or attempt.regrouping == "notice"))
    if attempt and attempt.straggler and now >= attempt.straggler[1]:
        (rank, _), attempt.straggler = attempt.straggler, None
        # One that has moved on takes a second or two to say so.
        todo += _name_straggler(run, attempt, rank) if rank == _idle_rank(run, attempt) else []
    return todo


def watch_waits(run: LiveRun, attempt: Attempt, now: float) -> list[Instruction]:
    if attempt.is_aborted or blame(attempt.finished):
        return []
    if failure := deadlock(attempt.waiting, attempt.finished):
        run.verdict, attempt.deadlock = Outcome(failure=failure), failure
        return attempt.locate() + attempt.abort()
    todo, rank = run.settle_prompts(now), _idle_rank(run, attempt)
    if rank is None or attempt.straggler or _topic(attempt, rank) in run.said:
        return todo
    attempt.straggler = rank, now + stacks.LOCATE_SECONDS
    return todo + attempt.locate()


def _idle_rank(run: LiveRun, attempt: Attempt) -> int | None:
    if attempt.is_aborted or run.state is State.PAUSED or run.prompts.is_holding(attempt):
        return None
    return straggler(attempt.waiting, attempt.finished)


def _topic(attempt: Attempt, rank: int) -> object:
    return "idle", rank, attempt.waiting[rank].traceback


def _name_straggler(run: LiveRun, attempt: Attempt, rank: int) -> list[Instruction]:
    limit = format_time(run.spec.limits.stall_seconds)
    return run.say(
        f"Rank {rank}, on {attempt.placements[rank].worker}, has been idle for {limit} while other "
        "ranks wait for it. If it is stuck, interrupt twice to kill the run.\n"
        + stacks.describe(attempt),
        topic=_topic(attempt, rank),
    )


def take_notice(
    run: LiveRun, attempt: Attempt, who: str, now: float, *, is_excused: bool
) -> list[Instruction]:
    """A rank is about to be lost: save first."""
    attempt.is_excused |= is_excused
    if attempt.regrouping == "notice" or attempt.is_aborted:
        return []
    attempt.regrouping = "notice"
    run.loss = Failure("", f"{who} was told to end.")
    run.log("saves a checkpoint and moves. %s", run.loss.message)
    if not attempt.has_started:
        return attempt.abort()
    attempt.end_by(now + orders.NOTICE_SECONDS)
    return attempt.tell_leader(orders.Regroup(run.id, at_once=True))


def cause_of_loss(run: LiveRun, attempt: Attempt) -> Failure | None:
    if attempt.regrouping == "notice" and blame(attempt.finished) in ("loss", "echo"):
        return run.loss
    return root_cause(attempt.finished)


def begin(run: LiveRun, attempt: Attempt, now: float) -> list[Instruction]:
    """The attempt is over, and another is to follow."""
    run.attempt, run.lost_at = None, now
    count = ""
    if blame(attempt.finished) == "cell":
        assert run.grown_from
        run.loss, run.most, run.grown_from = None, run.grown_from, None
        text = f"The cell cannot resume with more workers, so it keeps to {run.most}."
    elif attempt.is_excused and attempt.regrouping == "growth":
        run.loss, run.grown_from = None, len(attempt.workers)
        text = "More workers are free."
    elif attempt.is_excused and attempt.regrouping == "loan":
        run.loss, text = None, "It was about to lend its workers to its fork."
    else:
        run.loss = loss = cause_of_loss(run, attempt)
        assert loss
        ranks = f"Rank {', '.join(map(str, loss.ranks))} was lost. " if loss.ranks else ""
        # The last words of a crash come with the error, should it come to that.
        text = f"{ranks}{logs.summary(loss.message)}"
        if not attempt.is_excused:
            run.restarts += 1
            count = f" (restart {run.restarts} of {run.spec.max_restarts})"
    text += f" The run goes on {run.where_it_resumes()}{count}."
    run.log("is recovering. %s", text)
    return run.publish(events.StateChanged(State.RECOVERING), now) + run.say(text, topic=now)


def final_failure(run: LiveRun, attempt: Attempt) -> Failure | None:
    failure = cause_of_loss(run, attempt)
    if failure is None or blame(attempt.finished) == "cell":
        return failure
    limit = run.spec.max_restarts
    return _adding(failure, f"The run has used all of its restarts (--max-restarts {limit}).")


def no_replacement(run: LiveRun) -> Failure:
    waited = format_time(run.spec.limits.wait_seconds)
    return _adding(
        run.loss or Failure("", ""),
        f"The run needs {run.fewest} workers and has had {len(run.gang)} for {waited} (the "
        f"setting nbcluster.recovery.wait). With `-n 1:{run.most}` it would go on with fewer.",
    )


def _adding(failure: Failure, line: str) -> Failure:
    return replace(failure, message=f"{failure.message}\n{line}".strip())
