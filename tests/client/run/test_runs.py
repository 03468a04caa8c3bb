"""A run's life on a real cluster: scalars, output, errors and controls."""

import json
import math
import subprocess
import sys
import urllib.request

import dask.config
import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from nbcluster import ClusterError, RemoteError
from nbcluster.protocol.events import Applied, Refused
from tests.support import PATIENCE, events_of, every_backend, wait_until

MODEL = """
import keras, nbcluster, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
x = np.linspace(0, 1, 40, dtype="float32")[:, None]
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.01), "mse")
def fit(**options):
    return model.fit(x, x, batch_size=10, verbose=0, **options)
"""
PIDS = "import os; print(os.getpid())"


def steps(run, key):
    return [step for step, _ in run.scalars[key]]


def test_trainers_stay_warm_also_after_an_error(cells):
    # However many cells earlier tests have run on them.
    ageless = "import sys; sys.modules['nbcluster.trainer.execution'].MOST_CELLS = 10**6"
    first = cells.remote(f"{ageless}\n{PIDS}")
    with pytest.raises(RemoteError, match="ranks 0, 1"):
        cells.remote("undefined")
    second = cells.remote(PIDS)
    assert first.logs(0) == second.logs(0) != first.logs(1) == second.logs(1)


@every_backend
def test_scalars_arrive_once_each_and_tensorboard_reads_them(cells, folder):
    cells.local("import tensorflow as tf; early = tf.summary.create_file_writer('tb/early')")
    run = cells.remote(
        MODEL
        + """
board = keras.callbacks.TensorBoard("tb/fit", update_freq="batch")
first = fit(epochs=2, validation_split=0.25, callbacks=[board])
second = fit(epochs=1)
writer = tf.summary.create_file_writer("tb/own")
@tf.function
def write():
    with writer.as_default():
        for step in tf.range(3000, dtype=tf.int64):
            tf.summary.scalar("a/b", step, step)
write()
tf.summary.scalar("bare", float("nan"), step=5)
with early.as_default():
    tf.summary.scalar("c", 2.5, step=1)
""",
        name="my run",
    )
    scalars = run.scalars
    losses = cells["first"].history["loss"] + cells["second"].history["loss"]
    assert scalars["train/epoch_loss"] == list(enumerate(losses))
    assert scalars["validation/epoch_loss"] == list(enumerate(cells["first"].history["val_loss"]))
    assert steps(run, "train/batch_loss") == list(range(1, 11))
    assert steps(run, "train/epoch_learning_rate") == [0, 1]
    assert steps(run, "validation/evaluation_loss_vs_iterations") == [3, 6]
    assert scalars["own/while/a/b"] == [(step, step) for step in range(3000)]
    assert scalars["early/c"] == [(1, 2.5)]
    assert math.isnan(scalars["bare"][0][1])
    assert (run.epoch, run.logdir) == (3, folder / "logs/nbcluster/my run")

    files = EventMultiplexer(size_guidance={"scalars": 0}).AddRunsFromDirectory(str(run.logdir))
    files.Reload()
    on_disk = {
        f"{name}/{tag}".removeprefix("./"): [point.step for point in files.Scalars(name, tag)]
        for name, tags in files.Runs().items()
        for tag in tags["scalars"]
    }
    assert on_disk == {key: steps(run, key) for key in scalars}
    assert len(list((folder / "tb/fit/validation").iterdir())) == 1


@pytest.mark.wide
def test_the_tensorboard_server_opens_a_runs_folder(cells):
    run = cells.remote(MODEL + "fit(epochs=2)")
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--logdir",
        run.logdir,
        "--load_fast=false",
    ]
    with subprocess.Popen(
        [*command, "--host=127.0.0.1", "--port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(line for line in server.stderr if " at http" in line).split()[3]
            url = f"{address}data/plugin/scalars/"
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            wait_until(lambda: "epoch_loss" in json.load(fetch(f"{url}tags")).get("train", {}))
            query = f"{url}scalars?run=train&tag=epoch_loss"
            wait_until(lambda: len(json.load(fetch(query))) == 2)
            values = [value for _, _, value in json.load(fetch(query))]
        finally:
            # Its handler for SIGTERM fails if it finds the pipe closed.
            server.kill()
    assert values == pytest.approx([value for _, value in run.scalars["train/epoch_loss"]])


def test_a_name_used_again_gets_a_fresh_folder(cells):
    first, second = (cells.remote("", name="same") for _ in range(2))
    assert first.logdir != second.logdir
    assert cells.cluster._session.find_run("same") is second._tracker


def test_output_from_below_python_is_kept_by_rank(cells):
    run = cells.remote("""
        import os, nbcluster, tensorflow as tf
        os.system(f"echo child of {nbcluster.rank()}")
        tf.print("from a graph")
    """)
    assert sorted(run.logs(1).splitlines()) == ["child of 1", "from a graph"]
    with pytest.raises(ClusterError, match="from 0 to 1"):
        run.logs(2)


@every_backend
def test_an_error_on_one_rank_ends_all_and_names_the_line(cells, folder):
    pids = cells.remote(PIDS)
    with pytest.raises(RemoteError) as failure:
        cells.remote(
            MODEL
            + """
def check(epoch, logs):
    open(f'checkpoint-{epoch}', 'w').close()
    if epoch == 1 and nbcluster.rank() == 1:
        raise ValueError("only here")
fit(epochs=10**6, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=check)])
"""
        )
    text = str(failure.value)
    assert text.startswith("the cell failed on rank 1\nTraceback")
    assert 'raise ValueError("only here")' in text
    assert "ValueError: only here\n\n`nbcluster.current().attach(" in text
    assert "nbcluster/" not in text
    assert (folder / "checkpoint-1").exists()
    wait_until(lambda: not psutil.pid_exists(int(pids.logs(0))))
    assert cells.remote(MODEL + "fit()").epoch == 1
    # Until that cell, it was kept for a post mortem.
    wait_until(lambda: not psutil.pid_exists(int(pids.logs(1))))


def test_a_crash_is_named_and_not_its_echo(cells):
    with pytest.raises(RemoteError, match=r"rank 1\n.*ended by SIGSEGV"):
        cells.remote(
            MODEL + "import ctypes\nfit()\nnbcluster.rank() and ctypes.string_at(0)\nfit()",
            max_restarts=0,
        )


@every_backend
def test_a_collective_on_one_rank_is_an_error_with_its_line(cells):
    with pytest.raises(RemoteError, match=r"(?s)model\.predict\(x\).*this line needs all ranks"):
        cells.remote(MODEL + "if nbcluster.rank() == 0:\n    model.predict(x)")


def test_runs_that_need_the_same_workers_take_turns(cells, tmp_path):
    first = cells.start(
        f"import os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.01)"
    )
    second, third = cells.start("a = 1"), cells.start("b = 1")
    wait_until(lambda: first.state == "running")
    third.stop()
    with pytest.raises(ClusterError, match="stopped while in line, so its cell never ran"):
        third.result()
    assert (third.state, second.state) == ("stopped", "queued")
    with pytest.raises(TimeoutError):
        second.result(0)
    (tmp_path / "go").touch()
    assert second.result() == {"a": 1}


@every_backend
def test_pausing_and_added_epochs_equal_one_longer_fit(cells):
    source = (
        MODEL
        + """
totals = []
class Watch(keras.callbacks.Callback):
    def on_train_end(self, logs):
        totals.append(self.params["epochs"])
history = fit(epochs={}, validation_split=0.25, callbacks=[Watch()]).history
"""
    )
    expected = cells.start(source.format(4), seed=1).result()
    run = cells.start(source.format(2), seed=1, step=True)
    wait_until(lambda: run.state == "paused")
    assert run.epoch == 1
    run.set(epochs=4)
    run.step()
    wait_until(lambda: run.state == "paused" and run.epoch == 2)
    run.resume()
    result = run.result()
    assert result["history"] == expected["history"]
    assert result["totals"] == expected["totals"] == [4]
    assert result["model"].get_weights() == expected["model"].get_weights()
    assert [(mark.label, mark.epoch) for mark in events_of(run, Applied)][1] == ("epochs = 4", 1)


@every_backend
def test_controls_apply_within_an_epoch_on_all_ranks(cells):
    run = cells.start(
        MODEL
        + """
endless = tf.data.Dataset.from_tensor_slices((x, x)).batch(10).repeat()
model.fit(endless, steps_per_epoch=10**8, verbose=0)
done = int(model.optimizer.iterations.numpy())
later = fit(epochs=3)
print(done, model.optimizer.learning_rate.numpy(), model.get_weights())
"""
    )
    wait_until(lambda: run.scalars)
    run.pause()
    wait_until(lambda: run.state == "paused")
    at_pause = steps(run, "train/batch_loss")[-1]
    run.set(learning_rate=0.5)
    run.stop()
    result = run.result()
    assert (run.state, result["done"], result["later"].history["loss"]) == ("stopped", at_pause, [])
    assert run.logs(0) == run.logs(1)
    assert run.logs().startswith(f"{at_pause} 0.5 ")
    with pytest.raises(ClusterError, match="already ended"):
        run.pause()


@every_backend
def test_a_control_that_cannot_apply_says_why(cells):
    schedule = (
        "model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), 'mse')"
    )
    run = cells.start(f"{MODEL}{schedule}\nfit(epochs=3, initial_epoch=1)", step=True)
    wait_until(lambda: run.state == "paused")
    for bad in (
        {},
        {"epochs": 0},
        {"epochs": 2.5},
        {"learning_rate": math.nan},
        {"learning_rate": -1},
    ):
        with pytest.raises(ClusterError):
            run.set(**bad)
    run.set(epochs=1, learning_rate=0.1)
    run.resume()
    run.result()
    too_few, scheduled = (event.reason for event in events_of(run, Refused))
    assert "Use 2 or more" in too_few
    assert "follows a schedule" in scheduled


@every_backend
def test_an_own_loop_takes_controls_between_epochs(cells):
    source = """
rates = [
    float(model.optimizer.learning_rate.numpy()) for _ in nbcluster.epochs(2, state={"m": [model]})
]
"""
    run = cells.start(MODEL + source, step=True)
    wait_until(lambda: run.state == "paused")
    run.set(epochs=3, learning_rate=0.25)
    run.resume()
    np.testing.assert_allclose(run.result()["rates"], [0.01, 0.25, 0.25])
    assert run.epoch == 3


def test_a_worn_trainer_is_replaced_once_it_holds_no_value(cells):
    def trainer_of(source=""):
        cells.remote(f"import os\npid = os.getpid()\n{source}", workers=1, strategy="none")
        return cells["pid"]

    first = trainer_of(
        "import sys, threading\nlock = threading.Lock()\n"
        "sys.modules['nbcluster.trainer.execution'].MOST_CELLS = 1"
    )
    assert trainer_of("assert not lock.locked()") == first
    del cells["lock"]
    assert trainer_of() == first
    assert trainer_of() != first


def test_the_notebook_holds_only_the_latest_displays(cells, monkeypatch):
    monkeypatch.setattr("nbcluster.cluster.scheduler.displays.SHOWN_SECONDS", 0)
    with dask.config.set({"nbcluster.output.keep-rich": "25 kB"}):
        run = cells.remote("for letter in 'abcd': display(letter * 10_000)")
    assert [line[:3] for line in run.logs().splitlines()] == ["[Th", "[Th", "'cc", "'dd"]


def test_wait_follows_each_step_and_returns_at_the_end(cells):
    run = cells.start("import nbcluster\nfor _ in nbcluster.epochs(9): pass", step=True)
    for epoch in range(1, 5):
        assert (run.wait("paused", timeout=PATIENCE), run.epoch) == ("paused", epoch)
        run.step()
    run.wait("paused", timeout=PATIENCE)
    with pytest.raises(TimeoutError, match=r"still paused after 0\.01 s"):
        run.wait("running", "recovering", timeout=0.01)
    for wrong, advice in [("pasued", "Did you mean paused"), (5, "write timeout=5")]:
        with pytest.raises(ClusterError, match=advice):
            run.wait(wrong)
    run.stop()
    assert run.wait("paused", timeout=PATIENCE) == run.wait() == "stopped"
    assert cells.start("1 / 0").wait("paused", timeout=PATIENCE) == "failed"
