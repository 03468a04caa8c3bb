"""The life cycle of runs, with no cluster."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcluster import ClusterError
from nbcluster.cluster.state import AbortLater, ClusterState, Publish, Send
from nbcluster.protocol import commands, events, orders
from nbcluster.protocol.spec import Blob, Failure, Limits, Outcome, Parcel, RunSpec

EMPTY = Parcel(Blob("0" * 32, 0), [])


def spec(run, workers, kernel="k"):
    return RunSpec(
        run, run, "user", kernel, "", "", EMPTY, [], [], [], [], workers, "auto", 0, Limits(1, 1, 1)
    )


def cluster_of(workers):
    state = ClusterState()
    state.kernel_joined("k")
    for worker in workers:
        state.report(worker, orders.Joined("host", 0, 0))
    return state


def executing(workers="ab"):
    state = cluster_of(workers)
    state.submit(spec("r", len(workers)))
    for worker in workers:
        state.report(worker, orders.Ready("r", f"{worker}:1", None))
    return state


def sent(instructions, kind):
    return [i.worker for i in instructions if isinstance(i, Send) and isinstance(i.order, kind)]


def ended(instructions):
    published = (i for i in instructions if isinstance(i, Publish))
    return {i.run: i.event for i in published if isinstance(i.event, events.Ended)}


def finished(message=None, tally=1, **options):
    return orders.Finished(
        "r", Outcome(EMPTY, failure=message and Failure("", message)), tally, **options
    )


def test_a_wide_run_is_not_overtaken():
    state = cluster_of("ab")
    assert sent(state.submit(spec("r", 1)), orders.Prepare) == ["a"]
    assert state.submit(spec("wide", 2)) == state.submit(spec("narrow", 1)) == []
    assert sent(state.report("a", finished()), orders.Prepare) == ["a", "b"]
    assert state.runs["narrow"].phase == "queued"
    with pytest.raises(ClusterError, match="needs 3 workers, but the cluster has 2"):
        state.submit(spec("too wide", 3))


def test_a_gang_that_lost_a_trainer_starts_afresh_and_keeps_early_controls():
    state = cluster_of("ab")
    state.submit(spec("r", 2))
    assert state.command("r", commands.Pause()) == []
    state.report("a", orders.Ready("r", "a:1", "earlier"))
    assert [i.order.fresh for i in state.report("b", orders.Ready("r", "b:1", None))] == [True] * 2
    state.report("b", orders.Ready("r", "b:1", None))
    todo = state.report("a", orders.Ready("r", "a:2", None))
    assert todo[:2] == [
        Send("a", orders.Start("r", ["a:2", "b:1"])),
        Send("a", orders.Steer("r", commands.Pause())),
    ]


def test_the_cause_is_reported_even_if_its_echo_comes_first():
    state = executing()
    assert state.report("a", finished("echo", None, collateral=True)) == [AbortLater("r")]
    assert sent(state.abort("r"), orders.Abort) == ["b"]
    todo = state.report("b", finished("crash", None))
    assert ended(todo)["r"].outcome == Outcome(failure=Failure("", "crash", ranks=[1]))
    assert sent(todo, orders.Retire) == ["a", "b"]


def test_a_lost_worker_fails_its_run_and_what_can_no_longer_start():
    state = executing()
    state.submit(spec("next", 2))
    assert "cluster has 1" in ended(state.worker_left("b"))["next"].outcome.failure.message
    todo = state.report("a", finished("aborted", None, collateral=True))
    assert "left the cluster" in ended(todo)["r"].outcome.failure.message


@pytest.mark.parametrize(
    ("other", "is_deadlock"),
    [
        (orders.Waiting("r", 5, 1, ""), False),
        (orders.Waiting("r", 4, 2, ""), False),
        (orders.Waiting("r", 5, 2, ""), True),
        (finished(tally=5), False),
        (finished(tally=4), True),
    ],
)
def test_only_a_real_mismatch_is_a_deadlock(other, is_deadlock):
    state = executing()
    state.report("a", orders.Waiting("r", 5, 1, "line"))
    assert bool(sent(state.report("b", other), orders.Abort)) == is_deadlock


def test_a_kernel_that_leaves_takes_its_runs_and_trainers():
    state = executing()
    state.submit(spec("next", 2))
    todo = state.kernel_left("k")
    assert list(ended(todo)) == ["next"]
    assert (
        sent(todo, orders.Abort)
        == sent(todo, orders.Retire)
        == sent(todo, orders.Rest)
        == ["a", "b"]
    )


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["submit", "kill", "finish", "lose", "join"]), st.integers(0, 2))
    )
)
def test_every_run_ends_once_and_no_worker_is_shared(stimuli):
    state, submitted, log = cluster_of("abc"), [], []

    def finish(worker):
        run = state.run_on(worker)
        return state.report(worker, orders.Finished(run.spec.id, Outcome())) if run else []

    for action, number in stimuli:
        worker = "abc"[number]
        if action == "submit" and number < len(state.workers):
            submitted.append(str(len(submitted)))
            log += state.submit(spec(submitted[-1], number + 1))
        elif action == "kill" and submitted:
            log += state.command(submitted[-1], commands.Kill())
        elif action == "finish":
            log += finish(worker)
        elif action == "lose":
            log += state.worker_left(worker)
        elif action == "join":
            log += state.report(worker, orders.Joined("host", 0, 0))
        busy = [member for run in state.runs.values() for member in run.gang]
        assert len(busy) == len(set(busy))
    for worker in "abc" * (len(submitted) + 1):
        log += finish(worker)
    endings = [i.run for i in log if isinstance(i, Publish) and isinstance(i.event, events.Ended)]
    assert sorted(endings) == sorted(submitted)
