"""`%cluster debug`, `%cluster stack` and stall reports, in a real kernel."""

import signal
import sys

import psutil
import pytest

from nbcluster.cluster.worker import trainer_pool
from tests.support import Reply, is_gone, wait_until
from tests.support.prompts import LATEST, converse, next_prompt, setting

pytestmark = pytest.mark.usefixtures("no_run_left")

RANK = "import nbcluster, os, time\nrank = nbcluster.rank()\n"
ON_TWO = f"%%cluster -n 2\n{RANK}"
FAILS = f"""{ON_TWO}
def divide(top):
    bottom = 0
    return top / bottom
scale = 7
divide(rank + 10)
"""
# Rank 0 is left in a collective, so the gang cannot be used again.
ONE_FAILS = f"""{ON_TWO}
for epoch in nbcluster.epochs(2):
    print(os.getpid())
    assert rank == 0, "only here"
"""


def stack_with(kernel, *texts):
    def shown():
        stack = kernel.run("%cluster stack").stdout
        return all(text in stack for text in texts) and stack

    return wait_until(shown)


def trainer_of(kernel, rank):
    return psutil.Process(
        int(wait_until(lambda: kernel.value(f"{LATEST}.logs({rank})")).split()[0])
    )


def test_a_failed_cell_opens_where_it_raised_until_its_trainer_is_needed(kernel):
    assert "ZeroDivisionError" in kernel.attempt(FAILS).traceback
    name = kernel.value(f"{LATEST}.name")
    assert "`%cluster debug` opens it" in kernel.run("%cluster stack").stdout
    reply, prompts = converse(kernel, "%cluster debug", "p top, bottom, scale", "u", "u", "q")
    assert prompts == ["ipdb> "] * 4
    assert "return top / bottom" in reply.stdout
    assert "(10, 0, 7)" in reply.stdout
    assert "divide(rank + 10)" in reply.stdout
    assert "execution.py" not in reply.stdout
    reply, prompts = converse(kernel, f"%cluster debug {name} --rank 1", "print(top)", "c")
    assert prompts[0] == "[rank 1] ipdb> "
    assert reply.stdout.endswith("11\n")
    assert "--rank must be" in kernel.attempt("%cluster debug --rank 2").traceback
    refused = kernel.read(Reply(kernel.client.execute("%cluster debug", allow_stdin=False)))
    assert "needs a front end that takes input" in refused.traceback

    kernel.run(f"{ON_TWO}assert 'scale' not in globals()")
    assert "its frames are gone" in kernel.attempt("%cluster debug").traceback
    latest = kernel.value(f"{LATEST}.name")
    assert "has not failed: it has finished" in kernel.attempt(f"%cluster debug {latest}").traceback


def test_the_one_rank_that_failed_is_kept_but_holds_no_worker(kernel, cluster):
    assert "only here" in kernel.attempt(ONE_FAILS).traceback
    assert "Try `--rank 1`" in kernel.attempt("%cluster debug --rank 0").traceback
    reply = kernel.start("%cluster debug")
    assert next_prompt(kernel, reply)["prompt"] == "[rank 1] ipdb> "
    assert cluster.submit("ran = True", workers=3).result()["ran"]
    kernel.client.input("p 'rank', rank")
    next_prompt(kernel, reply)
    kernel.client.input("q")
    assert "('rank', 1)" in kernel.read(reply).stdout
    trainer = trainer_of(kernel, 1)
    kernel.run(f"{ON_TWO}for epoch in nbcluster.epochs(2): pass")
    wait_until(lambda: is_gone(trainer))


@pytest.mark.parametrize("trainer_lasts", [True, pytest.param(False, marks=pytest.mark.wide)])
def test_the_frames_have_a_time_limit(kernel, tmp_path, trainer_lasts):
    freed = tmp_path / "freed"
    cell = f"""
import weakref
class Memory: pass
weakref.finalize(held := Memory(), os.makedirs, {str(freed)!r}, exist_ok=True)
1 / 0
"""
    with setting(kernel, "prompt-timeout", "1s"):
        kernel.attempt(ON_TWO + cell if trainer_lasts else ONE_FAILS)
    if trainer_lasts:
        wait_until(freed.exists)
    else:
        pid = int(kernel.value(f"{LATEST}.logs(1)"))
        wait_until(lambda: not psutil.pid_exists(pid))
    assert "its frames are gone" in kernel.attempt("%cluster debug").traceback


@pytest.mark.wide
def test_frames_that_hold_much_memory_give_way_to_anyones_run(kernel, cluster):
    def set_share(share):
        vars(sys.modules["nbcluster.cluster.worker.trainer_pool"])["LARGE_SHARE"] = share

    kernel.attempt(FAILS)
    cluster.client.run(set_share, 0)
    try:
        cluster.submit("pass", workers=3).result()
    finally:
        cluster.client.run(set_share, trainer_pool.LARGE_SHARE)
    assert "its frames are gone" in kernel.attempt("%cluster debug").traceback


@pytest.mark.wide
def test_an_interrupt_ends_a_command_and_then_the_debugger(kernel, tmp_path):
    kernel.attempt(FAILS)
    reply = kernel.start("%cluster debug")
    next_prompt(kernel, reply)
    kernel.client.input(f"!os.mkdir({str(tmp_path / 'began')!r}); time.sleep(1000)")
    wait_until((tmp_path / "began").exists)
    kernel.manager.interrupt_kernel()
    assert next_prompt(kernel, reply)
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.read(reply).stdout
    assert converse(kernel, "%cluster debug", "p top", "q")[0].stdout.endswith("10\n")
    kernel.run(f"{ON_TWO}for epoch in nbcluster.epochs(2): pass")


@pytest.mark.wide
@pytest.mark.parametrize(
    "cell",
    [
        (
            "import keras, numpy as np\n"
            "model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])\n"
            "model.compile('sgd', 'mse')\n"
            "check = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / (1 - rank))\n"
            "x = np.ones((8, 1))\n"
            "model.fit(x, x, epochs=3, verbose=0, callbacks=[check])"
        ),
        pytest.param(
            "import torch\n"
            "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))\n"
            "x = torch.ones(8, 1)\n"
            "model(x[:, : 1 - rank]).sum().backward()",
            marks=pytest.mark.torch,
        ),
    ],
    ids=["tensorflow", "torch"],
)
def test_a_model_can_be_called_after_its_peers_have_gone(kernel, cell):
    failed = kernel.attempt(f"%%cluster -n 2\n{RANK}{cell}")
    assert "failed on rank 1" in failed.traceback
    command = "p tuple((m := __import__('__main__')).model(m.x).shape)"
    assert "(8, 1)" in converse(kernel, "%cluster debug", command, "q")[0].stdout


def test_stack_groups_ranks_and_sees_into_native_calls_and_frozen_ones(kernel):
    cell = f"""%%cluster -n 3 --background
{RANK}import ctypes
print(os.getpid(), flush=True)
for epoch in nbcluster.epochs(1):
    if rank == 1:
        time.sleep(0.5)
        ctypes.PyDLL(None).sleep(1000)
    time.sleep(1000)
"""
    kernel.run(cell)
    stack = stack_with(kernel, "Ranks 0, 2: running", "Rank 1: in a native call")
    assert stack.count("time.sleep(1000)") == 1
    assert "line 9, in <module>\n    ctypes.PyDLL(None).sleep(1000)" in stack
    trainer_of(kernel, 2).send_signal(signal.SIGSTOP)
    stack_with(kernel, "Rank 0: running", "Rank 1: in a native call", "Rank 2: frozen")


@pytest.mark.wide
def test_stack_of_a_run_that_is_starting_and_of_one_in_line(kernel):
    kernel.run("""
        import time
        class Slow:
            def __reduce__(self):
                return time.sleep, (1000,)
        slow = Slow()
    """)
    kernel.run("%%cluster -n 3 --background\nslow")
    stack_with(kernel, "Ranks 0-2: opening the cell's inputs")
    kernel.run("%%cluster -n 1 --background\npass")
    assert "is queued, and has no ranks now" in kernel.run("%cluster stack").stdout


def test_a_deadlock_is_reported_with_every_ranks_stack(kernel):
    cell = "if rank == 2: time.sleep(1000)\nif rank == 0: next(nbcluster.epochs(1))"
    failure = kernel.attempt(f"%%cluster -n 3\n{RANK}{cell}").traceback
    assert "this line needs all ranks" in failure
    assert "Rank 0: waiting for other ranks\n" in failure
    assert "Rank 1: finished\nRank 2: running\n" in failure
    assert "if rank == 2: time.sleep(1000)" in failure


@pytest.mark.wide
def test_a_straggler_and_a_frozen_trainer_are_reported_with_stacks(kernel):
    with setting(kernel, "stall-timeout", "3s"):
        reply = kernel.start(f"{ON_TWO}if rank: time.sleep(1000)\nnext(nbcluster.epochs(1))")
        kernel.read(reply, lambda reply: "while other ranks wait for it" in reply.stderr)
        kernel.manager.interrupt_kernel()
        kernel.read(reply, lambda reply: "Interrupt again" in reply.stderr)
        kernel.manager.interrupt_kernel()
        assert "Rank 0: waiting for other ranks" in kernel.read(reply).stderr
        assert "if rank: time.sleep(1000)" in reply.stderr
        cell = "%%cluster -n 1 --max-restarts 0\nimport ctypes\nctypes.PyDLL(None).sleep(1000)"
        failure = kernel.attempt(cell).traceback
    assert "was frozen for 3 s" in failure
    assert "ctypes.PyDLL(None).sleep(1000)" in failure
