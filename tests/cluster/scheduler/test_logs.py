"""What an operator can read of a run's life."""

import logging

from nbcluster.protocol import orders
from nbcluster.protocol.spec import Failure, Outcome
from tests.support.state_machine import Machine


def test_the_log_says_why_a_run_was_queued_restarted_and_moved(caplog):
    caplog.set_level(logging.INFO, "nbcluster.cluster")
    machine = Machine(["a", "b"])
    machine.submit("first", (2, 2))
    machine.submit("second", (1, 1))
    machine.start()
    machine.finish("a", "Its trainer crashed. Its last output:\nprivate", blame="loss")
    machine.finish("b", "The run was aborted.", blame="echo")
    machine.start()
    machine.state.report("b", orders.Leaving())
    assert caplog.messages == [
        "Worker a joined: host, 0 GPUs",
        "Worker b joined: host, 0 GPUs",
        "Run user/first (first) starts attempt 1 on a, b",
        "Run user/second (second) is queued at place 1: it needs 1 workers, and 0 of 2 are free",
        (
            "Run user/first (first) is recovering. Rank 0 was lost. Its trainer crashed. The run "
            "goes on from the start, as there is no checkpoint yet (restart 1 of 3)."
        ),
        "Run user/first (first) starts attempt 2 on a, b",
        "Run user/first (first) saves a checkpoint and moves. The worker b was told to end.",
    ]


def test_the_log_has_a_cells_kind_of_error_but_not_its_text(caplog):
    caplog.set_level(logging.INFO, "nbcluster.cluster")
    machine = Machine(["a"])
    machine.submit("run", (1, 1))
    machine.start()
    machine.report("a", orders.Finished("run", Outcome(failure=Failure("KeyError", "private"))))
    assert caplog.messages[-1] == "Run user/run (run) failed: KeyError"
