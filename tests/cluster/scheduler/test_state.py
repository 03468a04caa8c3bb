"""The life cycle of runs, with no cluster."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from nbcluster import ClusterError
from nbcluster.cluster.scheduler.state import LONG_PAUSE_SECONDS
from nbcluster.protocol import controls, events, orders
from nbcluster.protocol.spec import Failure, File, Outcome
from tests.support.state_machine import EMPTY, Machine, ended, notices, sent


def executing():
    machine = Machine("ab")
    machine.submit("r", (2, 2))
    machine.start()
    return machine


def test_a_run_gets_all_its_workers_or_waits_in_line():
    machine = Machine("ab")
    assert sent(machine.submit("r", (1, 1)), orders.Prepare) == ["a"]
    todo = machine.submit("wide", (2, 2)) + machine.submit("narrow", (1, 1))
    assert [i.event for i in todo] == [events.Queued(1, 1), events.Queued(2, 2)]
    assert sent(machine.finish("a"), orders.Prepare) == ["a", "b"]
    with pytest.raises(ClusterError, match="needs 3 workers, but the cluster has 2"):
        machine.submit("too wide", (3, 3))


def test_a_gang_that_lost_a_trainer_starts_afresh_and_keeps_early_controls():
    machine = Machine("ab")
    machine.submit("r", (2, 2))
    assert machine.state.control("r", controls.Pause()) == []
    machine.report("a", orders.Ready("r", "a:1", "earlier"))
    assert [i.order.fresh for i in machine.report("b", orders.Ready("r", "b:1", None))] == [
        True
    ] * 2
    assert [i.order for i in machine.start()] == [
        *[orders.Start("r", ["a:1", "b:1"])] * 2,
        orders.ApplyControl("r", controls.Pause()),
    ]


def test_the_cause_is_reported_even_if_its_echo_comes_first():
    machine = executing()
    assert machine.finish("a", "echo", blame="echo") == []
    assert sent(machine.wait(3), orders.Abort) == ["b"]
    todo = machine.finish("b", "the cell's own")
    assert ended(todo)["r"].outcome == Outcome(failure=Failure("", "the cell's own", ranks=[1]))
    assert sent(todo, orders.Retire) == ["a", "b"]


def test_a_loss_resumes_from_the_last_whole_checkpoint_with_later_controls():
    machine = executing()
    machine.state.control("r", controls.Set(epochs=9))
    machine.save("ab", epochs=1, controls=1)
    machine.save("a", epochs=2)
    machine.state.control("r", controls.Pause())
    assert sent(machine.finish("b", "crash", blame="loss"), orders.Abort) == ["a"]
    todo = machine.finish("a", "aborted", blame="echo")
    assert notices(todo) == [
        "Rank 1 was lost. crash The run goes on from its checkpoint after epoch 1 (restart 1 of 3)."
    ]
    assert todo[-1].order.resumption.checkpoint.position.epochs_done == 1
    assert [i.order for i in machine.start()[2:]] == [orders.ApplyControl("r", controls.Pause())]


@pytest.mark.parametrize(
    ("workers", "seconds", "goes_on"), [((1, 2), 0, True), (None, 16, True), ((2, 2), 301, False)]
)
def test_how_long_a_run_waits_for_a_lost_worker(workers, seconds, goes_on):
    machine = Machine("ab")
    machine.submit("r", workers)
    machine.start()
    machine.state.worker_left("b")
    todo = machine.finish("a", "aborted", blame="echo")
    if seconds:
        assert not sent(todo + machine.wait(seconds - 2), orders.Prepare)
        todo = machine.wait(2)
    assert sent(todo, orders.Prepare) == ["a"] * goes_on
    assert goes_on or "-n 1:2" in ended(todo)["r"].outcome.failure.message


def test_a_replacement_goes_to_the_run_that_lost_a_worker_before_the_queue():
    machine = executing()
    machine.submit("next", (1, 1))
    machine.state.worker_left("b")
    machine.finish("a", "aborted", blame="echo")
    machine.join("c")
    assert machine.state.runs["r"].gang == ["a", "c"]


def lose(machine, worker, survivor):
    machine.note(machine.state.worker_left(worker))
    return machine.finish(survivor, "aborted", blame="echo")


def test_two_runs_that_each_lost_a_worker_go_on_in_turn():
    machine = Machine("abcd")
    for run in ("first", "second"):
        machine.submit(run, (2, 2))
    machine.start()
    lose(machine, "b", "a")
    assert sent(lose(machine, "d", "c"), orders.Prepare) == ["a", "c"]
    machine.start()
    assert not ended(machine.wait(1000))
    todo = machine.finish("a") + machine.finish("c")
    assert (list(ended(todo)), sent(todo, orders.Prepare)) == (["first"], ["a", "c"])


def test_nobody_waits_long_for_the_workers_of_a_paused_run():
    machine = Machine("abc")
    machine.submit("paused", (1, 1))
    machine.start()
    machine.report("a", orders.Emitted("paused", [events.StateChanged(events.State.PAUSED)]))
    todo = machine.submit("wide", (3, 3)) + machine.submit("narrow", (1, 1))
    assert not sent(todo + machine.wait(LONG_PAUSE_SECONDS), orders.Prepare)
    assert sent(machine.wait(1), orders.Prepare) == ["b"]
    assert not ended(machine.wait(1000))
    assert sent(machine.finish("a") + machine.finish("b"), orders.Prepare) == ["a", "b", "c"]


def test_a_sweep_that_was_stopped_between_two_trials_begins_no_more():
    machine = Machine("a")
    machine.submit("s.1", (1, 1), sweep="s")
    trial = machine.state.runs["s.1"].spec
    machine.finish("a")
    machine.state.halt_sweep(trial, by="teacher")
    with pytest.raises(ClusterError, match="teacher stopped this sweep"):
        machine.submit("s.2", (1, 1), sweep="s")
    assert sent(machine.submit("t.1", (1, 1), sweep="t"), orders.Prepare) == ["a"]


def test_a_kernel_that_came_back_unannounced_keeps_its_trainers():
    machine = Machine("a")
    machine.state.kernel_left("k")
    machine.submit("r", (1, 1))
    machine.start()
    assert not sent(machine.finish("a"), orders.Retire)


def test_growth_and_a_warning_use_no_restart():
    machine = Machine("a")
    machine.submit("r", (1, 2), max_restarts=0)
    machine.start()
    assert machine.join("b")[-1].order == orders.Regroup("r", at_once=False)
    assert sent(machine.save("a", epochs=1, is_last=True), orders.Abort) == ["a"]
    assert sent(machine.finish("a", "aborted", blame="echo"), orders.Prepare) == ["a", "b"]
    machine.start()
    assert machine.state.report("a", orders.Leaving())[0].order == orders.Regroup("r", True)
    machine.save("ab", epochs=2, is_last=True)
    machine.finish("a", "aborted", blame="echo")
    assert sent(machine.finish("b", "aborted", blame="echo"), orders.Prepare) == ["b"]


def test_a_cell_that_cannot_resume_with_more_workers_keeps_its_size():
    machine = Machine("a")
    machine.submit("r", (1, 2))
    machine.start()
    machine.join("b")
    machine.save("a", epochs=1, is_last=True)
    machine.finish("a", "aborted", blame="echo")
    machine.start(runs=False)
    machine.finish("a", "other batches")
    assert sent(machine.finish("b", "other batches"), orders.Prepare) == ["a"]
    assert not sent(machine.start() + machine.wait(1), orders.Regroup)
    assert ended(machine.finish("a", "the cell's own"))["r"].state == "failed"


def test_notice_with_no_chance_to_save_uses_no_restart():
    machine = Machine("ab")
    machine.submit("r", (1, 2), max_restarts=0)
    machine.start()
    machine.state.report("b", orders.Leaving())
    assert sent(machine.wait(13), orders.Abort) == ["a", "b"]
    machine.finish("a", "aborted", blame="echo")
    assert sent(machine.finish("b", "aborted", blame="echo"), orders.Prepare) == ["a"]


def test_a_worker_that_others_cannot_reach_is_left_out():
    machine = Machine("abc")
    machine.submit("r", (1, 3))
    machine.start()
    for worker, unreachable in {"a": [1], "b": [0], "c": [1]}.items():
        todo = machine.finish(worker, "cut", blame="loss", unreachable=unreachable)
    assert sent(todo, orders.Prepare) == ["a", "c"]
    assert not sent(machine.start() + machine.wait(1), orders.Regroup)


@pytest.mark.parametrize(
    ("other", "is_deadlock"),
    [
        (orders.Waiting("r", 5, 1, ""), False),
        (orders.Waiting("r", 4, 2, ""), False),
        (orders.Waiting("r", 5, 2, ""), True),
        (orders.Finished("r", Outcome(), 5), False),
        (orders.Finished("r", Outcome(), 4), True),
    ],
)
def test_only_a_real_mismatch_is_a_deadlock(other, is_deadlock):
    machine = executing()
    machine.report("a", orders.Waiting("r", 5, 1, "line"))
    assert bool(sent(machine.report("b", other), orders.Abort)) == is_deadlock


def test_a_run_outlives_its_kernel_and_then_frees_the_trainers():
    machine = executing()
    assert not sent(machine.state.kernel_left("k"), orders.Abort | orders.Rest)
    todo = machine.finish("a") + machine.finish("b")
    assert ended(todo)["r"].state == "finished"
    assert sent(todo, orders.Retire) == sent(todo, orders.Rest) == ["a", "b"]


def test_a_teachers_limits():
    machine = Machine("abc", most_workers=2, longest_run=100, longest_pause=10)
    with pytest.raises(ClusterError, match="at most 2"):
        machine.submit("wide", (3, 3))
    assert sent(machine.submit("r", None), orders.Prepare) == ["a", "b"]
    machine.start()
    machine.report("a", orders.Emitted("r", [events.StateChanged(events.State.PAUSED)]))
    assert machine.wait(9) == []
    todo = machine.wait(2)
    assert "limit for a pause" in notices(todo)[0]
    assert todo[-1].order == orders.ApplyControl("r", controls.Stop())
    assert sent(machine.wait(61), orders.Abort) == ["a", "b"]


@pytest.mark.parametrize("has_ended", [True, False])
def test_the_minute_to_wind_down_spares_results_on_their_way_and_keeps_files(has_ended):
    machine = Machine("a", longest_run=100)
    machine.submit("r", None)
    machine.start()
    machine.wait(101)
    assert machine.wait(61)[0].order.salvage
    files = [File("best.keras", None)]
    outcome = Outcome(EMPTY, files, None if has_ended else Failure("", "aborted"), stopped=True)
    todo = machine.report("a", orders.Finished("r", outcome, blame="echo"))
    found = ended(todo)["r"].outcome
    assert (found.values, found.files) == (EMPTY if has_ended else None, files)
    assert has_ended or "still running 60 s after" in found.failure.message


def test_torch_gets_a_rank_for_each_gpu_and_no_gpu_serves_two_runs():
    machine = Machine("")
    machine.join("a", gpus=["GPU-0", "GPU-1"])
    placements = [i.order.placement for i in machine.submit("r", None, framework="torch")[2:]]
    first = orders.Placement("a", 0, 0, 2, ("GPU-0", "GPU-1"))
    assert placements == [first, replace(first, rank=1, local_rank=1)]
    machine.join("b", gpus=["GPU-0", "GPU-1"])
    assert machine.submit("next", (1, 1))[-1].order.placement.gpus == ()


ACTIONS = [
    "submit",
    "kill",
    "stop",
    "start",
    "finish",
    "crash",
    "save",
    "lose",
    "warn",
    "join",
    "wait",
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2)), min_size=15))
def test_every_run_ends_once_and_no_worker_is_shared(stimuli):
    machine, submitted = Machine("abc"), []
    state = machine.state
    for action, number in stimuli:
        worker = "abc"[number]
        run = state.run_on(worker)
        if action == "submit" and number < len(state.workers):
            submitted.append(str(len(submitted)))
            machine.submit(submitted[-1], [None, (1, 3), (3, 3)][number])
        elif action in ("kill", "stop") and submitted:
            command = controls.Kill() if action == "kill" else controls.Stop()
            machine.note(state.control(submitted[-1], command))
        elif action == "start":
            machine.start()
        elif action in ("finish", "crash"):
            machine.finish(worker, *(["crash"] if action == "crash" else []), blame="loss")
        elif action == "save" and run and run.attempt and run.attempt.has_started:
            machine.save(run.gang, epochs=1, is_last=bool(run.attempt.regrouping))
        elif action == "lose":
            machine.note(state.worker_left(worker))
        elif action == "warn":
            machine.note(state.report(worker, orders.Leaving()))
        elif action == "join" and worker not in state.workers:
            machine.join(worker)
        elif action == "wait":
            machine.wait(20**number)
        busy = [member for run in state.runs.values() for member in run.gang]
        assert len(busy) == len(set(busy))
    for worker in list(state._leaving):
        machine.note(state.worker_left(worker))
    for _ in range(2 * len(submitted) + 1):
        for worker in "abc":
            machine.finish(worker)
        machine.wait(400)
    endings = [i.run for i in machine.log if isinstance(getattr(i, "event", 0), events.Ended)]
    assert sorted(endings) == sorted(submitted)
