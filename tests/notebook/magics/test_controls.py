"""`--step`, `--background` and the subcommands, in a real kernel and in terminal IPython."""

import subprocess
import sys

import pytest

from nbcluster.notebook.follow.answers import ANSWER_SECONDS
from tests.support import PATIENCE, wait_until

STEPS = 4
SETUP = f"""
import keras, nbcluster, numpy as np
x = np.arange({STEPS} * 8, dtype="float32").reshape(-1, 1) / 100
def train(epochs, rate=0.01):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model, model.fit(x, x, batch_size=8, epochs=epochs, verbose=0)
"""
LATEST = "__import__('nbcluster').current().runs()[-1]"


@pytest.fixture
def kernel(kernel):
    kernel.run(SETUP)
    wait_for_answers(kernel, PATIENCE)
    yield kernel
    kernel.run("for run in nbcluster.current().runs(): run.stop()")
    wait_for_answers(kernel, ANSWER_SECONDS)


def wait_for_answers(kernel, seconds):
    kernel.run(f"__import__('nbcluster').notebook.follow.answers.ANSWER_SECONDS = {seconds}")


def wait_for(kernel, state, epoch):
    wait_until(lambda: kernel.value(f"({LATEST}.state, {LATEST}.epoch)") == (state, epoch))


def completions(kernel, code):
    reply = kernel.client.complete(code, reply=True, timeout=PATIENCE)["content"]
    return [code[: reply["cursor_start"]] + match for match in reply["matches"]]


def test_subcommands_steer_a_background_run(kernel):
    kernel.run("%%cluster -n 2 --name net --background --step\nmodel, history = train(2)")
    wait_for(kernel, "paused", 1)
    assert not kernel.value("'model' in globals()")
    assert kernel.run("%cluster pause").stdout == "net is already paused.\n"
    said = kernel.run("%cluster set net epochs=4 learning_rate=0.125").stdout
    assert said == "net: epochs = 4, learning rate = 0.125.\n"
    kernel.run("%cluster step")
    wait_for(kernel, "paused", 2)
    assert kernel.run("%cluster resume net").stdout == "net: running.\n"
    wait_for(kernel, "finished", 4)

    optimizer = "int(model.optimizer.iterations), float(model.optimizer.learning_rate)"
    assert kernel.value(f"(len(history.epoch), {optimizer})") == (4, 4 * STEPS, 0.125)
    assert "has already ended" in kernel.attempt("%cluster pause").traceback


def test_pause_and_stop_say_what_they_did(kernel):
    kernel.run("%%cluster -n 2 --name long --background\nmodel, history = train(10**6)")
    wait_until(lambda: kernel.value(f"{LATEST}.epoch"))
    assert kernel.run("%cluster pause").stdout == "long: paused.\n"
    assert kernel.run("%cluster stop").stdout == "long: stopped.\n"
    wait_until(lambda: kernel.value("'history' in globals()"))
    assert kernel.value(f"{LATEST}.state") == "stopped"


def test_a_refused_control_is_said_once(kernel):
    rate = "keras.optimizers.schedules.CosineDecay(0.01, 100)"
    kernel.run(f"%%cluster -n 2 --background --step\ntrain(3, {rate});")
    wait_for(kernel, "paused", 1)
    reply = kernel.attempt("%cluster set epochs=5 learning_rate=0.1")
    assert "epochs = 5" in reply.stdout
    assert "The learning rate cannot be set" in reply.traceback
    assert kernel.run("pass").stderr == ""


def test_a_late_refusal_is_said_in_a_later_cell(kernel, tmp_path):
    release = tmp_path / "release"
    wait = f"import os, time\nprint('in')\nwhile not os.access({str(tmp_path)!r} + '/release', 0):"
    kernel.run(f"%%cluster -n 2 --background\n{wait} time.sleep(0.02)")
    wait_until(lambda: kernel.value(f"{LATEST}.logs()"))
    wait_for_answers(kernel, 0.1)
    assert "will apply it when" in kernel.run("%cluster set epochs=3").stdout
    release.touch()
    assert wait_until(lambda: "no training loop was left" in kernel.run("pass").stderr)


def test_a_background_run_never_overwrites_a_rebound_name(kernel):
    kernel.run("kept = changed = 'before'")
    kernel.run(
        "%%cluster -n 2 --background --step\n"
        "for _ in nbcluster.epochs(2): kept = changed = new = 'theirs'"
    )
    wait_for(kernel, "paused", 1)
    kernel.run("kept = 'mine'\n%cluster resume")
    wait_until(lambda: "did not overwrite kept," in kernel.run("pass").stderr)
    assert kernel.value("(kept, changed, new)") == ("mine", "theirs", "theirs")


@pytest.mark.parametrize(
    "order", [("one", "two"), pytest.param(("two", "one"), marks=pytest.mark.wide)]
)
def test_of_two_background_runs_the_later_cell_has_the_last_word(kernel, order):
    for name in ("one", "two"):
        kernel.run(
            f"%%cluster -n 1 --name {name} --background --step\n"
            f"for _ in nbcluster.epochs(2): shared = {name} = {name!r}"
        )
        wait_for(kernel, "paused", 1)
    said = ""
    for name in order:
        kernel.run(f"%cluster resume {name}")
        while (
            "arrived"
            not in (reply := kernel.run(f"if {name!r} in globals(): print('arrived')")).stdout
        ):
            said += reply.stderr
        said += reply.stderr
    assert kernel.value("shared") == "two"
    assert "rebound" not in said
    assert ("shared, which the later two has set" in said) == (order[0] == "two")


def test_a_background_failure_is_said_in_a_later_cell(kernel):
    kernel.run("%%cluster -n 2 --background\nraise ValueError('no luck')")
    assert "ValueError: no luck" in wait_until(lambda: kernel.run("pass").stderr)


def test_compare_and_completion_know_the_runs(kernel):
    for name, value in (("fast", 1), ("'far off'", 2)):
        kernel.run(
            f"%%cluster -n 2 --name {name}\nimport tensorflow as tf\n"
            f"tf.summary.scalar('score', {value}, step=0);"
        )
    kernel.run("%%cluster -n 2 --name bare\npass")
    (shown,) = kernel.run("%cluster compare fast 'far off'").displays
    assert shown["text/plain"].splitlines()[-1].split() == ["score", "1", "2"]
    assert "no curves in bare" in kernel.attempt("%cluster compare fast bare").traceback
    assert "Did you mean fast?" in kernel.attempt("%cluster compare fst").traceback
    assert "bare" not in kernel.run("%cluster compare").displays[0]["text/plain"]
    assert completions(kernel, "%cluster stop fa") == ["%cluster stop fast"]
    assert completions(kernel, "%cluster compare fast 'f") == ["%cluster compare fast 'far off'"]


@pytest.mark.parametrize(
    ("typed", "endings"),
    [
        ("%cluster st", ["ack", "art", "atus", "ep", "op"]),
        ("a = 1\n%cluster connect --u", ["ser"]),
        ("%cluster set epochs=3 l", ["earning_rate="]),
        ("%%cluster -n 2 --sy", ["nc-batchnorm", "nc-every"]),
        ("%%cluster --strategy m", ["irrored", "ultiworker"]),
        ("%%cluster --strategy=mi", ["rrored"]),
        ("%%cluster -i trai", ["n"]),
        ("%%cluster -i x trai", ["n"]),
        ("%%cluster -i x -o x,trai", ["n"]),
        ("%%cluster -i x --backg", ["round"]),
        ("%cluster pull x trai", ["n"]),
        ("%%cluster --step\nnp.linsp", ["ace"]),
    ],
)
def test_tab_completes(kernel, typed, endings):
    assert completions(kernel, typed) == [typed + ending for ending in endings]


def test_a_background_run_in_terminal_ipython(cluster, tmp_path):
    script = f"""\
%load_ext nbcluster
%cluster connect {cluster.client.scheduler.address}
import nbcluster, time
%%cluster -n 1 --strategy none --name loop --background --step
for last in nbcluster.epochs(2): pass


while {LATEST}.state != 'paused': time.sleep(0.02)

%cluster set epochs=3
%cluster resume
{LATEST}.result();
print('last is', last)
"""
    command = [sys.executable, "-m", "IPython", "--simple-prompt", f"--ipython-dir={tmp_path}"]
    done = subprocess.run(
        command, input=script, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    assert "loop runs in the background" in done.stdout
    assert "loop: epochs = 3." in done.stdout
    assert "loop has finished" in done.stderr
    assert "last is 2" in done.stdout
