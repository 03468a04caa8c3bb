"""Images, histograms and text, from a real cell to the kernel and its event files."""

import os
import signal
from functools import partial

import dask.config
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import nbcluster
from nbcluster.client.run import album
from nbcluster.client.run.album import Album
from nbcluster.protocol.events import Checkpointed
from nbcluster.protocol.media import MOST_BYTES, Media
from tests.support import PATIENCE, events_of, notices, wait_until


def held(run):
    """The steps of each series, by its kind, folder and tag."""
    return {
        (steps[0].kind, steps[0].folder, steps[0].tag): [media.step for media in steps]
        for steps in run._tracker.album.series()
    }


def on_disk(folder, tag):
    """As TensorBoard reads them: the plugin, and the steps."""
    files = EventAccumulator(str(folder), tensor_size_guidance={}, size_guidance={"tensors": 0})
    points = files.Reload().Tensors(tag)
    return files.SummaryMetadata(tag).plugin_data.plugin_name, [point.step for point in points]


def test_each_kind_arrives_once_and_still_reaches_tensorboard(cells, folder):
    run = cells.remote("""
        import keras, numpy as np, tensorflow as tf
        x = np.linspace(0, 1, 80, dtype="float32").reshape(40, 2)
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="d")], name="m")
        model.compile("sgd", "mse")
        board = keras.callbacks.TensorBoard("tb/fit", histogram_freq=1, write_images=True)
        model.fit(x, x, batch_size=20, epochs=2, verbose=0, callbacks=[board])

        def write(step):
            tf.summary.image("picture", tf.ones((2, 4, 4, 3)), step)
            tf.summary.histogram("values", x, step)
            tf.summary.text("words", "hello", step)
        with tf.summary.create_file_writer("tb/own").as_default():
            write(1)
            tf.function(write)(tf.constant(2, tf.int64))
        write(7)
    """)
    own = {"image": "picture", "histogram": "values", "text": "words"}
    found = held(run)
    weights = {key: found.pop(key) for key in list(found) if key[1] == "train"}
    assert found == {
        (kind, writer, tag): steps
        for kind, tag in own.items()
        for writer, steps in (("own", [1, 2]), ("", [7]))
    }
    assert sorted(kind for kind, _, _ in weights) == ["histogram"] * 2 + ["image"] * 2
    assert all(steps == [0, 1] for steps in weights.values())

    for plugin, tag in zip(("images", "histograms", "text"), own.values(), strict=True):
        assert on_disk(folder / "tb/own", tag) == (plugin, [1, 2])
        assert on_disk(run.logdir / "own", tag) == (plugin, [1, 2])
        assert on_disk(run.logdir, tag) == (plugin, [7])
    for kind, _, tag in weights:
        assert on_disk(folder / "tb/fit/train", tag) == (f"{kind}s", [0, 1])


def test_a_recovery_repeats_no_step_and_a_kernel_that_attaches_gets_them_all(cluster, folder):
    killed = folder.parent / "killed"
    source = f"""
import os, time, nbcluster, tensorflow as tf
print(os.getpid(), flush=True)
tf.summary.text("before", "once", 0)
count = tf.Variable(0)
for epoch in nbcluster.epochs(4, state=[count]):
    tf.summary.text("words", "again", epoch)
    while epoch == 2 and not os.path.exists({str(killed)!r}):
        time.sleep(0.1)
"""
    connect = partial(nbcluster.connect, cluster.client.scheduler.address, user=folder.parent.name)
    with connect() as first, dask.config.set({"nbcluster.checkpoint.share": 1}):
        run = first.submit(source, workers=1)
        wait_until(lambda: held(run).get(("text", "", "words")) == [0, 1, 2])
        wait_until(lambda: events_of(run, Checkpointed))
    os.kill(int(run.logs().split()[0]), signal.SIGKILL)
    killed.touch()
    with connect() as second:
        again = second.attach()
        assert again.wait(timeout=PATIENCE) == "finished"
    assert "Rank 0 was lost" in notices(again)
    assert held(again) == {("text", "", "before"): [0], ("text", "", "words"): [0, 1, 2, 3]}
    assert on_disk(again.logdir, "words") == ("text", [0, 1, 2, 3])
    assert on_disk(again.logdir, "before") == ("text", [0])


def test_a_resumed_run_and_a_fork_have_the_earlier_steps_once(cells):
    source = """
        import nbcluster, tensorflow as tf
        tf.summary.text("before", "once", 0)
        count = tf.Variable(0)
        for epoch in nbcluster.epochs({}, state=[count]):
            tf.summary.text("words", "again", epoch)
        tf.summary.text("after", "done", int(epoch))
    """
    with dask.config.set({"nbcluster.checkpoint.share": 1}):
        cells.remote(source.format(2), workers=1, name="worded")
        resumed = cells.remote(source.format(4), workers=1, resume="worded")
        fork = resumed.fork(3, epochs=5)
        assert fork.wait(timeout=PATIENCE) == "finished"
    for run, last in ((resumed, 3), (fork, 4)):
        steps = {"before": [0], "words": list(range(last + 1)), "after": [last]}
        assert held(run) == {("text", "", tag): found for tag, found in steps.items()}
    assert on_disk(resumed.logdir, "words") == ("text", [0, 1, 2, 3])
    assert on_disk(resumed.logdir, "after") == ("text", [3])


@pytest.mark.wide
def test_a_large_image_at_every_step_fills_nothing(cells, cluster):
    run = cells.remote(
        """
        import numpy as np, psutil, tensorflow as tf
        noise = np.random.randint(0, 256, (1, 600, 600, 3), "uint8")
        def write(steps):
            for step in steps:
                tf.summary.image("noise", noise, step)
            return psutil.Process().memory_info().rss
        early, late = write(range(10)), write(range(10, 600))
        """,
        workers=1,
    )
    *spread, latest = held(run)["image", "", "noise"]
    assert (spread, latest) == (list(range(0, 599, 16)), 599)
    assert cells["late"] - cells["early"] < 3 * MOST_BYTES
    assert run._tracker.album.size <= MOST_BYTES
    _, steps = on_disk(run.logdir, "noise")
    assert {*spread, latest} <= set(steps)
    assert len(steps) < 200

    def size(dask_scheduler, run):
        [plugin] = (each for each in dask_scheduler.plugins.values() if hasattr(each, "_records"))
        return plugin._records[run].log.size

    assert cluster.client.run_on_scheduler(size, run=run._tracker.id) < 1.01 * MOST_BYTES


def test_the_oldest_ended_runs_give_way(monkeypatch):
    monkeypatch.setattr(album, "_ended", album.deque())
    monkeypatch.setattr(album, "MOST_ENDED_BYTES", 25)
    albums = [Album() for _ in range(4)]
    for each in albums:
        each.add(Media("text", "", "x", 1, 0, 0.0, bytes(10)))
    for each in albums[1:]:
        each.close()
    assert [len(each) for each in albums] == [1, 0, 1, 1]
    assert [each.has_lost_series for each in albums] == [False, True, False, False]
