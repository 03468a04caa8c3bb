"""`input`, `getpass` and `breakpoint` in a cell, with a real kernel and a user at its prompts."""

import itertools
import subprocess
import sys

import pytest

from nbcluster import RemoteError
from nbcluster.protocol import controls
from tests.support import PATIENCE, Kernel, Reply, in_ci, wait_until
from tests.support.prompts import LATEST, converse, next_prompt, setting, wait_for_prompt

RANK = "import nbcluster\nrank = nbcluster.rank()\n"
ON_TWO = f"%%cluster -n 2\n{RANK}"
MODEL = """
import keras, nbcluster, numpy as np, tensorflow as tf
x = np.arange(16, dtype="float32").reshape(-1, 1) / 100
class Model(keras.Sequential):
    def train_step(self, data):
        if in_step:
            breakpoint()
        return super().train_step(data)
def train(epochs=1, **hooks):
    model = Model([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    hooks = keras.callbacks.LambdaCallback(**hooks)
    return model.fit(x, x, batch_size=8, epochs=epochs, verbose=0, callbacks=[hooks]).epoch
in_step = False
"""


pytestmark = pytest.mark.usefixtures("no_run_left")


def logs(kernel, rank):
    return kernel.value(f"{LATEST}.logs({rank})")


def test_input_is_asked_once_and_no_answer_is_recorded(kernel):
    kernel.run("from getpass import getpass")
    cell = """
print("menu")
name = input(f"Name, for rank {rank}? ")
print("lengths", len(name), len(getpass()))
"""
    reply = kernel.start(ON_TWO + cell)
    assert next_prompt(kernel, reply) == {"prompt": "Name, for rank 0? ", "password": False}
    kernel.read(reply, lambda reply: "menu" in reply.stdout)
    kernel.client.input("Ada Lovelace")
    assert next_prompt(kernel, reply) == {"prompt": "Password: ", "password": True}
    kernel.client.input("hunter2")
    assert next_prompt(kernel, reply) is None
    assert kernel.value("name") == "Ada Lovelace"
    assert [logs(kernel, rank) for rank in (0, 1)] == ["menu\nlengths 12 7\n"] * 2
    events = kernel.value(f"repr({LATEST}._tracker.events_from(0))")
    assert "Asked" in events
    assert not any(secret in events for secret in ("Lovelace", "hunter2"))


def test_each_rank_gets_the_answer_to_its_own_call(kernel, tmp_path):
    cell = f"""
import os, time
while rank and not os.path.exists({str(tmp_path / "late")!r}):
    time.sleep(0.02)
own = input("one? ") if rank else None
both = [input("both? ") for _ in range(2)]
open({str(tmp_path / "late")!r}, "w").close()
print(own, both)
"""
    _, prompts = converse(kernel, ON_TWO + cell, "a", "b", "c")
    assert prompts == ["both? ", "both? ", "[rank 1] one? "]
    assert [logs(kernel, rank) for rank in (0, 1)] == ["None ['a', 'b']\n", "c ['a', 'b']\n"]


def test_the_debugger_steps_all_ranks_alike_and_shows_rank_zero(kernel):
    kernel.run("def scaled(x):\n    breakpoint()\n    factor = 2\n    return x * factor")
    cell = "result = scaled(rank + 10)\nprint('result', result)"
    commands = "l", "p 'x', x", "until 4", "factor = 3", "w", "c"
    reply, prompts = converse(kernel, ON_TWO + cell, *commands)
    assert prompts == ["ipdb> "] * len(commands)
    assert "3     factor = 2" in reply.stdout
    assert "('x', 10)" in reply.stdout
    assert "('x', 11)" not in reply.stdout
    assert "result = scaled(rank + 10)" in reply.stdout
    assert "execution.py" not in reply.stdout
    assert kernel.value("result") == 30
    assert logs(kernel, 1).endswith("result 33\n")


def test_a_breakpoint_on_one_rank_is_no_stall(kernel, cluster):
    cell = """
for epoch in nbcluster.epochs(1):
    if rank == 1:
        breakpoint()
        done = True
"""

    def is_rank_zero_idle(dask_scheduler):
        (run,) = dask_scheduler.plugins["nbcluster"]._state.runs.values()
        return run.attempt.waiting[0].is_idle

    with setting(kernel, "stall-timeout", "3s"):
        reply = kernel.start(ON_TWO + cell)
        assert next_prompt(kernel, reply)["prompt"] == "[rank 1] ipdb> "
        wait_until(lambda: cluster.client.run_on_scheduler(is_rank_zero_idle))
        kernel.client.input("print('I am', rank)")
        next_prompt(kernel, reply)
        kernel.client.input("c")
        assert kernel.read(reply).status == "ok", reply.traceback
    assert "I am 1" in reply.stdout
    assert "idle" not in reply.stderr


def test_q_ends_the_cell_and_leaves_no_breakpoint_behind(kernel):
    reply, _ = converse(kernel, f"{ON_TWO}breakpoint()\nlost = 1\nlost = 2", "b 6", "q")
    assert "BdbQuit: quitting the debugger ends the cell" in reply.traceback
    assert not kernel.value("'lost' in globals()")
    reply, _ = converse(kernel, f"{ON_TWO}breakpoint()\nrank + 5", "b", "until 99", "n")
    assert "Num Type" not in reply.stdout
    assert reply.result == "5"


def test_an_interrupt_at_the_debugger_stops_training_and_keeps_the_results(kernel):
    reply = kernel.start(f"{ON_TWO}for last in nbcluster.epochs(1000):\n    breakpoint()")
    next_prompt(kernel, reply)
    kernel.manager.interrupt_kernel()
    assert next_prompt(kernel, reply) is None
    assert "The cell's results are in the notebook" in reply.traceback
    assert kernel.value("last") == 0


@pytest.mark.wide
def test_an_interrupt_at_input_is_raised_in_the_cell(kernel):
    reply = kernel.start(f"{ON_TWO}try:\n    input()\nexcept KeyboardInterrupt:\n    caught = 1")
    next_prompt(kernel, reply)
    kernel.manager.interrupt_kernel()
    kernel.read(reply)
    assert kernel.value("caught") == 1


@pytest.mark.parametrize("control", in_ci(["stop", "kill"], "kill"))
def test_a_control_from_elsewhere_takes_the_prompt_away(kernel, cluster, control):
    reply = kernel.start(f"{ON_TWO}input()")
    next_prompt(kernel, reply)
    connection = cluster._session.connection
    told = {"stop": controls.Stop(by="teacher"), "kill": controls.Kill()}[control]
    connection.control(connection.summaries()[-1].id, told)
    assert {"stop": "was stopped while it", "kill": "was killed"}[control] in (
        kernel.read(reply).traceback
    )
    assert "no longer waits for this answer" in reply.stderr


def test_an_unanswered_prompt_has_a_time_limit(kernel):
    with setting(kernel, "prompt-timeout", "1s"):
        reply = kernel.attempt(f"{ON_TWO}for _ in range(3):\n    breakpoint()\ninput()")
    assert "so the cell goes on, past all of its breakpoints" in reply.stderr
    assert "EOFError: The prompt got no answer. None came within 1s" in reply.traceback


@pytest.mark.parametrize("flag", in_ci(["", "--background", "--sweep a=1,2"], ""))
def test_with_no_front_end_nothing_waits(kernel, flag):
    cell = "a = 0\nbreakpoint()\ntry:\n    input()\nexcept EOFError as error:\n    why = str(error)"
    source = f"%%cluster -n 2 {flag}\n{cell}\nprint(a)"
    kernel.read(Reply(kernel.client.execute(source, allow_stdin="sweep" in flag)))
    why = kernel.value(f"{LATEST}.result({PATIENCE})['why']")
    assert ("trials have no prompt" if "sweep" in flag else "front end takes no input") in why


@pytest.mark.wide
def test_submit_has_no_prompt(cluster, folder):
    run = cluster.submit("breakpoint()\ninput()", workers=2)
    with (
        pytest.warns(UserWarning, match="past all of its breakpoints"),
        pytest.raises(RemoteError, match="Only a %%cluster cell has a prompt"),
    ):
        run.result(PATIENCE)


def test_a_background_run_waits_for_attach(kernel):
    kernel.run("%%cluster -n 2 --background --name asker\nword = input('? ')")
    wait_for_prompt(kernel)
    assert "asker waits at a prompt. `%cluster attach asker`" in kernel.run("pass").stderr
    wait_until(lambda: "Ranks 0, 1: at a prompt" in kernel.run("%cluster stack").stdout)
    converse(kernel, "%cluster attach asker", "late")
    assert kernel.value("word") == "late"


def test_a_recovery_replays_each_answer_at_its_own_epoch(kernel, tmp_path):
    (armed := tmp_path / "armed").touch()
    cell = f"""
import os
first, said = input("first? "), []
breakpoint()
for epoch in nbcluster.epochs(3, state=[said]):
    said.append(input(f"{{epoch}}? "))
    if epoch == 1 and rank == 1 and os.path.exists({str(armed)!r}):
        os.remove({str(armed)!r})
        os.kill(os.getpid(), 9)
"""
    with setting(kernel, "checkpoint.share", 1):
        reply, prompts = converse(kernel, ON_TWO + cell, "x", "first += 'y'", "c", "a", "b", "c")
    assert "from its checkpoint" in reply.stderr
    assert prompts == ["first? ", "ipdb> ", "ipdb> ", "0? ", "1? ", "2? "]
    assert kernel.value("(first, said)") == ("xy", ["a", "b", "c"])


def test_a_breakpoint_in_a_keras_callback(kernel):
    kernel.run(MODEL + "def look(epoch, logs):\n    breakpoint()\n    pass")
    commands = "p 'at', epoch", "c", "p 'at', epoch", "c"
    reply, _ = converse(kernel, "%%cluster -n 2\nran = train(2, on_epoch_end=look)", *commands)
    assert "('at', 0)" in reply.stdout
    assert "('at', 1)" in reply.stdout
    assert kernel.value("ran") == [0, 1]


@pytest.mark.wide
def test_a_breakpoint_in_a_step_that_is_being_traced(kernel):
    kernel.run(MODEL + "in_step = True")
    reply = kernel.start("%%cluster -n 2\nran = train(2)")
    commands = itertools.cycle(["p 'rows', data[0].shape[1]", "c"])
    while prompt := next_prompt(kernel, reply):
        assert prompt["prompt"] == "ipdb> "
        kernel.client.input(next(commands))
    assert "('rows', 1)" in reply.stdout, reply.traceback
    assert kernel.value("ran") == [0, 1]


@pytest.mark.torch
def test_a_command_may_enter_a_collective(kernel):
    cell = "import torch\ntotal = torch.ones(1)\nbreakpoint()\ntotal = int(total)"
    command = "torch.distributed.all_reduce(total)"
    converse(kernel, f"%%cluster -n 2\n{cell}", command, "c")
    assert kernel.value("total") == 2


@pytest.mark.wide
@pytest.mark.torch
def test_pytorchs_own_breakpoint(kernel):
    cell = "import torch.distributed\ntorch.distributed.breakpoint(rank=1)\ndone = True"
    reply, prompts = converse(kernel, ON_TWO + cell, "p 'rank', torch.distributed.get_rank()", "c")
    assert prompts[0] == "[rank 1] ipdb> "
    assert "('rank', 1)" in reply.stdout
    assert kernel.value("done")


@pytest.mark.wide
@pytest.mark.parametrize(
    "line",
    [
        "import pdb; pdb.set_trace()",
        "from IPython.core.debugger import set_trace; set_trace()",
        "from IPython.core.debugger import Pdb; Pdb().set_trace()",
        "get_ipython().debugger_cls().set_trace()",
        "from_notebook()",
    ],
)
def test_other_ways_into_the_debugger(kernel, line):
    kernel.run("from pdb import set_trace as from_notebook")
    reply, _ = converse(kernel, f"{ON_TWO}{line}\nrank", "p 'rank', rank", "c")
    assert "('rank', 0)" in reply.stdout


@pytest.mark.wide
def test_ranks_that_take_another_path_go_on(kernel):
    cell = "breakpoint()\nif rank == 0:\n    a = 1\nfor epoch in nbcluster.epochs(1):\n    b = 2"
    reply, _ = converse(kernel, ON_TWO + cell, "n", "n", "n", "n", "c")
    assert "another path than rank 0" in reply.stderr
    assert kernel.value("(a, b)") == (1, 2)


@pytest.mark.wide
def test_a_thread_may_ask_and_a_forked_child_may_not(kernel):
    cell = """
import multiprocessing, concurrent.futures
word = concurrent.futures.ThreadPoolExecutor().submit(input).result()
child = multiprocessing.get_context("fork").Process(target=lambda: (breakpoint(), input()))
child.start()
child.join()
code = child.exitcode
del child
"""
    converse(kernel, ON_TWO + cell, "threaded")
    assert kernel.value("(word, code)") == ("threaded", 1)


@pytest.mark.wide
def test_a_cell_that_blocks_asks_too(kernel):
    converse(kernel, "get_ipython().run_cell_magic('cluster', '-n 2', 'word = input()')", "here")
    assert kernel.value("word") == "here"


@pytest.mark.wide
def test_a_new_kernel_takes_over_the_prompt_of_one_that_died(kernel, cluster, tmp_path):
    with Kernel(tmp_path) as doomed:
        doomed.run(f"%load_ext nbcluster\n%cluster connect {cluster.client.scheduler.address}")
        cell = "%%cluster -n 2 --name orphan\nwords = input('1? '), input('2? ')\n1 / 0"
        reply = doomed.start(cell)
        next_prompt(doomed, reply)
        doomed.client.input("old")
        next_prompt(doomed, reply)
        doomed.process.kill()
    reply, prompts = converse(kernel, "%cluster attach orphan", "new")
    assert prompts == ["2? "]
    assert "ZeroDivisionError" in reply.traceback
    assert "('old', 'new')" in converse(kernel, "%cluster debug", "words", "q")[0].stdout


@pytest.mark.wide
def test_terminal_ipython(cluster, tmp_path):
    script = f"""\
%load_ext nbcluster
%cluster connect {cluster.client.scheduler.address}
%%cluster -n 2
word = input("Word? "); breakpoint(); word += "!"


typed
p word[:5] * 2
c
print("got", word)
"""
    command = [sys.executable, "-m", "IPython", "--simple-prompt", f"--ipython-dir={tmp_path}"]
    done = subprocess.run(
        command, input=script, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    assert "'typedtyped'" in done.stdout
    assert "got typed!" in done.stdout
