"""Sweeps on real workers, from Python."""

import gc
import math
import re
import tracemalloc
from textwrap import dedent

import numpy as np
import pytest
from tensorboard import context
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from nbcluster import ClusterError, ClusterWarning, RemoteError
from nbcluster.client.run import all_runs
from tests.support import PATIENCE, every_backend, wait_until

pytestmark = [pytest.mark.workshop, pytest.mark.filterwarnings("ignore::nbcluster.ClusterWarning")]

PRELUDE = """
import nbcluster, pathlib, time, tensorflow as tf
def report(value, step=0):
    tf.summary.scalar("error", value, step=step)
"""
ENDLESS = """
for epoch in nbcluster.epochs(10**6):
    report(x, epoch)
    time.sleep(0.05)
"""


@pytest.fixture
def start(cluster, folder):
    started = []

    def start(source, sweep, names=None, **flags):
        flags = {"metric": "error", "sweep": sweep} | flags
        started.append(cluster.submit(PRELUDE + dedent(source), names, **flags))
        return started[-1]

    yield start
    for sweep in started:
        sweep.stop()
        assert sweep._standings.ended.wait(PATIENCE)


def column(sweep, name):
    return [row[name] for row in sweep.table()]


def training(sweep, count):
    return wait_until(lambda: sum(trial.value is not None for trial in sweep.trials) == count)


def hparams_view(logdir):
    """The rows that TensorBoard's own backend gives its HParams page."""
    events = EventMultiplexer().AddRunsFromDirectory(str(logdir))
    events.Reload()
    provider = MultiplexerDataProvider(events, str(logdir))
    backend = backend_context.Context(TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=api_pb2.Status.values(), slice_size=100
    )
    reply = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    return [
        (
            {name: value.ListFields()[0][1] for name, value in group.hparams.items()},
            {f"{m.name.group}/{m.name.tag}": m.value for m in group.metric_values},
        )
        for group in reply.session_groups
    ]


@every_backend
def test_a_grid_trains_each_combination_as_a_lone_run_would(cluster, folder):
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    names = {"x": x, "y": x.sum(axis=1), "lr": "the notebook's"}
    cell = dedent("""
        import keras
        lr = 0.1
        shape = (3,)
        model = keras.Sequential([keras.layers.Dense(n) for n in (*shape, 1)])
        model.compile(keras.optimizers.SGD(lr), "mse")
        losses = model.fit(x, y, validation_split=0.25, epochs=3, verbose=0).history["val_loss"]
        del model, keras
    """)
    sweep = cluster.submit(cell, names, sweep=["lr=1e-4,0.1", "shape=(3,),(2, 2)"], seed=5)
    best = sweep.result(PATIENCE)

    assert [tuple(trial.params.values()) for trial in sweep.trials] == [
        (lr, shape) for lr in (1e-4, 0.1) for shape in [(3,), (2, 2)]
    ]
    finals = [trial.run.result()["losses"][-1] for trial in sweep.trials]
    assert len(set(finals)) == 4
    assert column(sweep, "final val_loss") == pytest.approx(sorted(finals))
    assert (best["lr"], best["losses"][-1]) == (sweep.best.params["lr"], min(finals))
    assert names["lr"] == "the notebook's"
    alone = cluster.submit(cell, names, workers=1, seed=5).result(PATIENCE)
    assert alone["losses"][-1] == pytest.approx(finals[2])

    rows = hparams_view(folder / "logs" / "nbcluster" / sweep.name)
    assert {(p["lr"], p["shape"]): m["validation/epoch_loss"] for p, m in rows} == pytest.approx(
        {(t.params["lr"], str(t.params["shape"])): t.value for t in sweep.trials}
    )


def test_all_trials_start_from_the_same_values_files_and_seed(start, folder):
    for name in "abcde":
        (folder / f"{name}.txt").write_text(name)
    names = {"data": np.zeros(100_000), "log": []}
    cell = """
        import random
        log.append(pathlib.Path(source["path"]).read_text())
        seen = data.sum(), random.random(), nbcluster.world_size()
        report(0)
    """
    sweep = start(cell, {"source": [{"path": f"{name}.txt"} for name in "abcde"]}, names)
    names["data"] += 1
    del names["log"]
    (folder / "e.txt").write_text("changed")
    sweep.result(PATIENCE)

    results = [trial.run.result() for trial in sweep.trials]
    assert [result["log"] for result in results] == [[name] for name in "abcde"]
    [(total, _, workers)] = {result["seen"] for result in results}
    assert (total, workers) == (0, 1)
    assert sweep.best is sweep.trials[0]


def test_failed_and_diverged_trials_are_never_best(start):
    cell = """
        report({1: 9.0, 2: float("nan"), 3: float("inf"), 4: 1.0, 5: 2.0}[x])
        assert x != 1, "too small"
    """
    sweep = start(cell, "x=1,2,3,4,5", metric="max:error")
    with pytest.warns(ClusterWarning, match=r"\.1 \(x=1\) failed. AssertionError: too small"):
        assert sweep.best.params == {"x": 5}
    assert column(sweep, "x") == [5, 4, 1, 2, 3]
    assert column(sweep, "state").count("finished") == 4
    assert math.isnan(sweep.trials[1].value)
    with pytest.raises(RemoteError, match="line 7"):
        sweep.trials[0].run.result()


def test_a_failed_trial_with_an_int_among_floats_gets_the_fix(start):
    sweep = start("report(len(x.hex()))", "x=1,0.5", metric="max:error")
    with pytest.warns(ClusterWarning) as told:
        assert sweep.best.params == {"x": 0.5}
    assert re.search(r"`x=1` is an int among floats.*write 1\.0", str(told[-1].message))


@pytest.mark.parametrize(
    ("cell", "flags", "message"),
    [
        ("1 / (x - x)", {}, "ZeroDivisionError"),
        ("report(x * float('nan'))", {}, "NaN or infinite"),
        ("report(x)", {"metric": "min:eror"}, "Did you mean error"),
        ("y = x", {}, "tf.summary.scalar"),
    ],
)
def test_with_no_best_trial_the_error_says_why(start, cell, flags, message):
    with pytest.raises(ClusterError, match=message):
        start(cell, "x=1,2", **flags).result(PATIENCE)


def test_without_validation_the_training_loss_decides_and_says_so(start):
    cell = """
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile("sgd", "mse")
        model.fit(tf.ones((4, 1)), x * tf.ones(4), verbose=0)
        del model
    """
    with pytest.warns(ClusterWarning, match="ranked by their training loss"):
        assert start(cell, "x=3,2", metric=None).best.value == pytest.approx(4)


def test_a_first_trial_that_did_not_validate_does_not_change_the_metric(start):
    cell = """
        tf.summary.scalar("train/loss", 1 / x, step=0)
        if x > 1:
            tf.summary.scalar("val/loss", x, step=0)
    """
    assert start(cell, "x=1,2,3", metric=None, workers=3).best.params == {"x": 2}


def test_a_value_that_the_cell_overwrites_unseen_is_pointed_out(start):
    sweep = start("globals().update(lr=5)\nreport(lr * x)", ["lr=1,2", "x=1,2"])
    with pytest.warns(ClusterWarning) as said:
        sweep.result(PATIENCE)
    assert [str(each.message)[:24] for each in said] == ["`lr` made no difference:"]


def test_a_name_must_be_read_and_not_rebound(start, cells):
    cells.local("def rate(): return lr\ndef decay():\n    global lr\n    lr /= 2")
    with pytest.raises(ClusterError, match=r"read `rates`.*Did you mean rate\?"):
        start("rate()", "rates=1,2", cells)
    with pytest.raises(ClusterError, match="function `decay` binds `lr`"):
        start("decay()", "lr=1,2", cells)
    assert start("report(rate())", "lr=2,1", cells).best.params == {"lr": 1}
    assert start("report(eval('z'))", "z=2,1", input="z").best.params == {"z": 1}


def test_files_do_not_clobber_each_other(start, folder):
    (folder / "model.txt").write_text("old")
    (folder / "data.txt").write_text("whole")
    cell = """
        pathlib.Path("model.txt").write_text(f"model {x}")
        pathlib.Path("out").mkdir()
        pathlib.Path("out", str(x)).write_text("own")
        if x != 1:
            pathlib.Path("poor.txt").write_text(str(x))
            pathlib.Path("data.txt").write_text("cleaned")
        report(x)
    """
    sweep = start(cell, "x=2,1,3,4")
    with pytest.warns(ClusterWarning) as said:
        sweep.result(PATIENCE)

    assert (folder / "model.txt").read_text() == "model 1"
    assert {path.name for path in folder.iterdir()} == {"model.txt", "data.txt", "out", "logs"}
    assert (folder / "data.txt").read_text() == "whole"
    assert {path.name for path in (folder / "out").iterdir()} == set("1234")
    for trial in sweep.trials:
        own = trial.run.logdir / "files" / "model.txt"
        assert own.read_text() == f"model {trial.params['x']}"
    assert "poor.txt, but no best trial" in str(said[-1].message)


def test_results_wait_on_disk(start):
    start("report(x)", "x=0,").result(PATIENCE)
    tracemalloc.start()
    sweep = start("blob = bytearray([x]) * 20_000_000\nreport(x)", {"x": range(5)})
    sweep._standings.ended.wait(PATIENCE)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 40_000_000
    assert sweep.trials[3].run.result()["blob"] == bytearray([3]) * 20_000_000


def test_one_trial_or_all_can_be_stopped_and_others_get_a_turn(start, cluster):
    sweep = start(ENDLESS, "x=5,4,3,2,1,0")
    training(sweep, 3)
    assert len(sweep.trials) == 3
    with pytest.raises(TimeoutError):
        sweep.result(0.01)
    other = cluster.submit("done = True", workers=1)
    sweep.trials[0].run.stop()
    assert other.result(PATIENCE) == {"done": True}
    training(sweep, 4)

    sweep.stop()
    assert sweep.best.params == {"x": 2}
    assert column(sweep, "state") == ["stopped"] * 4 + ["skipped"] * 2


def test_stopping_everything_on_the_cluster_ends_the_sweep(start, cluster):
    sweep = start(ENDLESS, {"x": range(9)})
    training(sweep, 3)
    connection = cluster._session.connection
    assert all_runs.stop_with_sweeps(connection, connection.summaries(), "teacher") == 3
    sweep.result(PATIENCE)
    assert len(sweep.trials) == 3


def test_a_trial_may_have_several_workers(start):
    sweep = start("report(x * nbcluster.world_size())", "x=1,2", workers=2)
    sweep.result(PATIENCE)
    assert column(sweep, "final error") == [2, 4]
    with pytest.raises(ClusterError, match="needs 9 workers"):
        start("report(x)", "x=1,2", workers=9)


def test_a_name_used_again_gets_fresh_folders(start):
    sweeps = [start("report(x)", "x=1,", name="same", logdir="tb") for _ in range(2)]
    assert len({sweep.best.run.logdir for sweep in sweeps}) == 2


def test_a_search_prunes_hopeless_trials(start):
    cell = """
        import math
        for epoch in nbcluster.epochs(12):
            report(abs(math.log10(lr) + 2) + 1 / (epoch + 1), epoch)
            time.sleep(0.08)
    """
    sweep = start(cell, "lr=log:1e-6:1.0", trials=12, seed=0)
    sweep.result(PATIENCE)

    rows = sweep.table()
    assert len({row["lr"] for row in rows}) == 12
    assert rows[0]["state"] == "finished"
    assert 1e-3 < sweep.best.params["lr"] < 1e-1
    assert any(row["state"] == "pruned" and row["epochs run"] < 12 for row in rows)


def test_a_search_with_nothing_to_go_by_ends_early(start):
    sweep = start("y = x", "x=0.0:1.0", trials=100)
    with pytest.raises(ClusterError, match="none reported error"):
        sweep.result(PATIENCE)
    assert 3 <= len(sweep.trials) <= 6
