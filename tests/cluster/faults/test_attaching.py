"""A run outlives its kernel, and a new kernel takes it over."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nbcluster
from nbcluster import ClusterError
from nbcluster.protocol.controls import Resume
from tests.cluster.faults.cells import Trials, gated, result, said, saved_at
from tests.support import Kernel, wait_until

pytestmark = pytest.mark.faults

BEFORE = """
import keras, numpy as np
scale = 2.0
class Scaled(keras.layers.Layer):
    def call(self, inputs):
        return inputs * scale
x = np.linspace(0, 1, 40, dtype="float32")[:, None]
model = keras.Sequential([keras.Input((1,)), Scaled(), keras.layers.Dense(1)])
model.compile("sgd", "mse")
notes = ["before"]
"""
CELL = """%%cluster -n 1 --name {name} {flags}
print("began")
history = model.fit(x, x, epochs=3, batch_size=10, verbose=0)
notes.append("after")
prediction = model.predict(x, verbose=0).tolist()
open("{name}.txt", "w").write("done")
"""


def connected(folder, cluster):
    kernel = Kernel(folder)
    kernel.run("%load_ext nbcluster")
    kernel.run(f"%cluster connect {cluster.client.scheduler.address} --user ada")
    return kernel


def summary(cluster, name):
    return next((run for run in cluster._session.connection.summaries() if run.name == name), None)


@pytest.mark.wide
def test_a_run_that_was_disconnected_from_can_still_recover(cluster, folder, tmp_path, every_epoch):
    with nbcluster.connect(cluster.client, user="grace") as first:
        trials = Trials(first, tmp_path / "faults")
        run = trials.start(gated(4) + "fault('end')", "epoch-1", "end", workers=1, name="left")
        wait_until(lambda: saved_at(run))
    trials.open("epoch-1")
    with nbcluster.connect(cluster.client.scheduler.address, user="grace") as second:
        run = second.attach()
        assert len(result(run)["history"]["loss"]) == 4
        assert "from its checkpoint after epoch" in said(run)[0]


def test_attaching_to_a_live_run_and_to_one_that_ended_meanwhile(cluster, folder):
    with connected(folder, cluster) as first:
        first.run(BEFORE)
        first.run(CELL.format(name="ended", flags="--background --step"))
        first.start(CELL.format(name="live", flags="--step"))
        wait_until(lambda: list(folder.glob("logs/nbcluster/live/train/events*")))
        wait_until(
            lambda: {summary(cluster, name).state for name in ("ended", "live")} == {"paused"}
        )
        # As the Restart button does, with an interrupt first.
        first.manager.restart_kernel()
    cluster._session.connection.control(summary(cluster, "ended").id, Resume())
    wait_until(lambda: summary(cluster, "ended").state == "finished")

    with connected(folder, cluster) as second:
        assert "Did you mean live?" in second.attempt("%cluster attach liv").traceback
        reply = second.read(second.start("%cluster attach"), lambda reply: "began" in reply.stdout)
        assert summary(cluster, "live").state == "paused"
        assert any("jupyter.widget" in str(shown) for shown in reply.displays)
        cluster._session.connection.control(summary(cluster, "live").id, Resume())
        assert second.read(reply).status == "ok", reply.traceback
        assert second.value("model.predict(x, verbose=0).tolist() == prediction")
        assert second.value("(notes, int(model.optimizer.iterations.numpy()))") == (
            ["before", "after"],
            12,
        )
        (files,) = folder.glob("logs/nbcluster/live*")
        points = EventAccumulator(str(files / "train")).Reload().Scalars("epoch_loss")
        assert [point.value for point in points] == pytest.approx(
            second.value("history.history['loss']")
        )

        second.run("%reset -f")
        assert "began" in second.run("%cluster attach ended").stdout
        assert second.value("model.predict(x, verbose=0).tolist() == prediction")
        assert (folder / "ended.txt").read_text() == "done"

    with pytest.raises(ClusterError, match="is a run of ada"):
        cluster.attach("live")
