"""`%%cluster --sweep` in a real kernel."""

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.workshop

IMPORTS = "import nbcluster, time, tensorflow as tf"
ENDLESS = f"""
{IMPORTS}
for epoch in nbcluster.epochs(10**6):
    tf.summary.scalar("loss", x, step=epoch)
    time.sleep(0.05)
outcome = x
del tf
"""


@pytest.fixture
def text_kernel(kernel):
    setting = "__import__('dask').config.set({{'nbcluster.widgets': {}}});"
    kernel.run(setting.format(False))
    yield kernel
    kernel.run(setting.format(True))


def test_the_best_trial_comes_back_as_a_lone_cell_would(kernel):
    kernel.run("log = []\nalias = log\nkept = 'as it was'")
    reply = kernel.run(f"""
%%cluster --sweep options={{'miss': 2}}, {{'miss': 1}} --sweep label="a, b",'<i>' --metric error
{IMPORTS}
label = "unused"
log.append(label)
if options["miss"] == 2:
    kept = "overwritten"
print("trial", label, options)
tf.summary.scalar("error", options["miss"] + len(label), step=0)
del tf
label * 2
""")
    assert reply.stdout == "trial <i> {'miss': 1}\n"
    assert reply.result == "'<i><i>'"
    assert kernel.value("(alias, kept, label, options)") == (
        ["<i>"],
        "as it was",
        "<i>",
        {"miss": 1},
    )
    assert kernel.value("sweep.trials[0].run.result()['kept']") == "overwritten"

    saved = reply.displays[-1]
    assert "best error 4 with options={'miss': 1}, label='<i>'" in saved["text/plain"]
    assert "image/png" in saved
    assert "<table>" in saved["text/html"]
    assert "<i>" not in saved["text/html"]

    kernel.run("%%cluster -n 1\nchosen = sweep.best.params['label'], len(sweep.trials)")
    assert kernel.value("(chosen, type(sweep).__name__)") == (("<i>", 4), "Sweep")


def test_a_cell_with_no_loss_succeeds_and_says_that_none_is_best(text_kernel):
    text_kernel.run("sweep = 'mine'")
    reply = text_kernel.run("%%cluster --sweep x=1,2\ny = 2 * x")
    assert "Your own value is in `sweep_before`" in reply.stderr
    assert text_kernel.value("sweep_before") == "mine"
    assert "finished, 2 of 2 trials ended" in reply.stdout
    assert "No trial is best" in reply.stderr
    assert text_kernel.value("[trial.run.result()['y'] for trial in sweep.trials]") == [2, 4]


def test_when_all_trials_fail_the_cell_fails_with_their_traceback(kernel):
    reply = kernel.attempt("%%cluster --sweep x=1,2\nx = 0\ny = [][x]")
    assert reply.error_name == "RemoteError"
    assert "line 3" in reply.traceback
    assert kernel.value("[row['state'] for row in sweep.table()]") == ["failed"] * 2


def test_other_flags_are_still_expanded(kernel):
    kernel.run("title = 'mine'")
    kernel.run("%%cluster --name {title} --sweep x=1,\ny = x")
    kernel.run("get_ipython().run_cell_magic('cluster', '-n 1 --name $title', 'y = 1')")
    assert kernel.value("[run.name for run in __import__('nbcluster').current().runs()[-2:]]") == [
        "mine.1",
        "mine",
    ]


def test_an_interrupt_keeps_the_best_so_far(text_kernel):
    reply = text_kernel.start(f"%%cluster --sweep x=3,2,4,1 --metric loss --name cut\n{ENDLESS}")
    logs = text_kernel.folder / "logs" / "nbcluster" / "cut"
    wait_until(lambda: len(list(logs.glob("*/events*"))) == 6)
    text_kernel.manager.interrupt_kernel()
    text_kernel.read(reply)

    assert reply.error_name == "KeyboardInterrupt"
    assert "stopped, 3 of 4 trials ended" in reply.stdout
    assert "skipped" in reply.stdout
    assert text_kernel.value("outcome") == 2


def test_in_the_background_names_arrive_at_the_end(kernel, request):
    request.addfinalizer(lambda: kernel.run("sweep.stop()"))
    kernel.run(f"%%cluster --background --sweep x=3,2,4,1 --metric loss\n{ENDLESS}")
    kernel.run("epoch = 'mine'")
    wait_until(lambda: kernel.value("[trial.value for trial in sweep.trials]") == [3, 2, 4])
    assert "is stopping" in kernel.run("%cluster stop\nsweep.best").stdout
    assert "did not overwrite epoch" in kernel.run("pass").stderr
    assert kernel.value("(outcome, epoch)") == (2, "mine")


def test_a_second_interrupt_kills_every_trial(text_kernel):
    cell = f"{IMPORTS}\ntf.summary.scalar('loss', x, step=0)\ntime.sleep(1000)"
    reply = text_kernel.start(f"%%cluster --sweep x=1,2 --metric loss --name stuck\n{cell}")
    logs = text_kernel.folder / "logs" / "nbcluster" / "stuck"
    wait_until(lambda: len(list(logs.glob("*/events*"))) == 4)
    text_kernel.manager.interrupt_kernel()
    text_kernel.read(reply, until=lambda reply: "Interrupt again" in reply.stderr)
    text_kernel.manager.interrupt_kernel()

    assert "The sweep was killed" in text_kernel.read(reply).traceback
    assert text_kernel.value("'x' in globals()") is False
    workers = "__import__('nbcluster').current()._session.connection.workers()"
    wait_until(lambda: not any(text_kernel.value(f"[worker.run for worker in {workers}]")))
