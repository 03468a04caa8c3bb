"""Who is asked and who is answered, and stall reports, with no cluster."""

import pytest

from nbcluster.cluster.scheduler.instructions import Publish, Send
from nbcluster.cluster.scheduler.prompts import LEADER_SECONDS
from nbcluster.cluster.scheduler.stacks import LOCATE_SECONDS, name_ranks
from nbcluster.protocol import controls, events, orders
from nbcluster.protocol.debugging import Answer, Asking, Locate, Located, Prompt, Reply
from nbcluster.protocol.spec import Outcome
from tests.support.state_machine import Machine, ended, notices, sent

INPUT = Asking("r", Prompt("password", "?"), "input", 3)


def at(line, turn=0, count=3):
    return Asking("r", Prompt("debugger", "ipdb> "), "breakpoint", count, turn, line)


def executing(workers="abc", **quotas):
    machine = Machine(workers, **quotas)
    machine.submit("r", (len(workers), len(workers)), can_prompt=True)
    machine.start()
    return machine


def asked(todo):
    published = (i.event for i in todo if isinstance(i, Publish))
    return [event for event in published if isinstance(event, events.Asked)]


def replies(todo):
    answers = (i.order for i in todo if isinstance(i, Send) and isinstance(i.order, Answer))
    return {answer.rank: answer.reply.text or answer.reply.kind for answer in answers}


def answer(machine, text, number=None):
    run, number = machine.state.runs["r"], number or asked(machine.log)[-1].number
    todo = run.prompts.answer(number, Reply("line", text), machine.now)
    return machine.note(todo + run.settle_prompts(machine.now))


def test_rank_zero_leads_however_late_it_comes_within_the_limit():
    machine = executing()
    assert not asked(machine.report("b", at("5")) + machine.wait(LEADER_SECONDS - 1))
    assert [event.rank for event in asked(machine.report("a", at("5")))] == [0]
    assert not replies(machine.wait(100))
    assert replies(answer(machine, "n")) == {0: "n", 1: "n"}
    assert replies(machine.report("c", at("5"))) == {2: "n"}


@pytest.mark.parametrize("prompt", [INPUT, at("5")], ids=["input", "breakpoint"])
@pytest.mark.parametrize("sign", ["finishes", "passes", "is silent"])
def test_another_rank_asks_once_rank_zero_will_not(prompt, sign):
    machine = executing()
    assert not asked(machine.report("c", prompt) + machine.report("b", prompt))
    assert not asked(machine.report("a", orders.Waiting("r", 3, 0, "")))
    if sign == "finishes":
        todo = machine.report("a", orders.Finished("r", Outcome(), 3))
    elif sign == "passes":
        todo = machine.report("a", orders.Waiting("r", 4, 0, ""))
    else:
        todo = machine.wait(LEADER_SECONDS + 1)
    assert [event.rank for event in asked(todo)] == [1]
    assert replies(answer(machine, "x")) == {1: "x", 2: "x"}


def test_a_breakpoint_that_another_rank_meets_at_a_later_step_is_its_own():
    machine = executing("ab")
    machine.report("a", at("5"))
    answer(machine, "c")
    assert not replies(machine.report("b", at("5", count=9)))
    assert [e.rank for e in asked(machine.report("a", orders.Waiting("r", 10, 0, "")))] == [1]


def test_a_rank_at_another_line_gets_no_command():
    machine = executing("ab")
    for worker in "ab":
        machine.report(worker, at("5"))
    answer(machine, "n")
    todo = machine.report("b", at("8", turn=1)) + machine.report("a", at("6", turn=1))
    assert replies(todo) == {1: "unanswered"}
    assert "another path than rank 0" in notices(todo)[0]
    assert replies(answer(machine, "x = 1")) == {0: "x = 1"}


def test_a_late_answer_is_not_taken_for_the_next_question():
    machine = executing("a")
    machine.report("a", at("5"))
    answer(machine, "n")
    machine.report("a", at("6", turn=1))
    assert not replies(answer(machine, "q", number=1))


def test_a_question_outlasts_a_recovery_and_its_answer_ends_with_the_run():
    machine = executing("ab")
    machine.report("a", INPUT)
    machine.finish("b", "killed", blame="loss")
    machine.finish("a", "aborted", blame="echo")
    assert not replies(answer(machine, "secret"))
    machine.start()
    todo = machine.report("a", INPUT) + machine.report("b", INPUT)
    assert (replies(todo), asked(todo)) == ({0: "secret", 1: "secret"}, [])
    run = machine.state.runs["r"]
    assert "secret" not in repr([machine.log, vars(run.prompts)])
    machine.finish("a")
    machine.finish("b")
    assert not run.prompts._replies


def test_a_teachers_limit_for_a_pause_holds_for_a_prompt():
    machine = executing("a", longest_pause=30)
    machine.report("a", at("5"))
    assert not replies(machine.wait(29))
    todo = machine.wait(2)
    assert "limit for a pause" in notices(todo)[0]
    assert replies(todo) == {0: "unanswered"}


def test_after_stop_breakpoints_are_passed_and_input_is_still_asked():
    machine = executing("a")
    machine.state.control("r", controls.Stop())
    assert replies(machine.report("a", at("5"))) == {0: "unanswered"}
    assert asked(machine.report("a", INPUT))


@pytest.mark.parametrize("is_at_prompt", [True, False])
def test_a_straggler_is_named_with_the_stacks_unless_a_prompt_holds_the_run(is_at_prompt):
    machine = executing("ab")
    if is_at_prompt:
        machine.report("a", at("5"))
    machine.report("a", orders.Waiting("r", 3, 0, "", is_idle=True))
    todo = machine.report("b", orders.Waiting("r", 4, 0, "", is_idle=True))
    assert bool(sent(todo, Locate)) != is_at_prompt
    machine.report("a", Located("r", "running", "  line 5\n"))
    said = notices(machine.wait(LOCATE_SECONDS))
    tail = "Rank 0: running\n  line 5\nRank 1: unknown: its worker, b, does not answer"
    assert [text.endswith(tail) for text in said] == ([] if is_at_prompt else [True])


def test_a_rank_that_was_idle_and_has_moved_on_is_not_named():
    machine = executing("ab")
    machine.report("a", orders.Waiting("r", 4, 0, "", is_idle=True))
    machine.report("b", orders.Finished("r", Outcome(), 4))
    machine.report("a", Located("r", "running"))
    machine.report("a", orders.Waiting("r", 4, 0, ""))
    machine.wait(LOCATE_SECONDS)
    assert not notices(machine.log)


def test_sixteen_ranks_that_agree_are_shown_once():
    machine = executing(workers := [f"w{n}" for n in range(18)])
    machine.report("w0", orders.Waiting("r", 5, 1, ""))
    assert sent(machine.report("w1", orders.Waiting("r", 5, 2, "")), Locate) == workers
    for rank, worker in enumerate(workers):
        line = "  evaluate\n" if rank in (1, 17) else "  fit\n"
        machine.report(worker, Located("r", "running", line, f"  library {rank % 2}\n"))
    for worker in workers:
        todo = machine.finish(worker, "aborted", blame="echo")
    assert ended(todo)["r"].outcome.failure.message.endswith(
        "\nRanks 0, 2-16: running\n  fit\nRanks 1, 17: running\n  evaluate\n  library 1"
    )


def test_the_names_of_ranks():
    assert [name_ranks(ranks) for ranks in ([3], [0, 1], range(16))] == [
        *("Rank 3", "Ranks 0, 1", "Ranks 0-15")
    ]
