"""A fork against the same schedule in one process."""

import dask.config
import numpy as np
import pytest

import nbcluster
from tests.client.stored.cells import (
    assert_equal_weights,
    contents,
    curve,
    finish,
    in_one_process,
    notebook,
    result,
    steered,
)
from tests.support import PATIENCE, Cells, every_backend, notices

pytestmark = pytest.mark.usefixtures("every_epoch")

FIT = """
history = model.fit(data, epochs=4, verbose=0).history
with open("last.txt", "w") as file:
    file.write(str(history["loss"][-1]))
"""


def assert_follows(fork, epochs, rates):
    model, losses = in_one_process(epochs, rates)
    assert_equal_weights(result(fork)["model"], model, 1e-4)
    np.testing.assert_allclose(curve(fork), losses, rtol=1e-4)
    assert result(fork)["history"]["loss"] == pytest.approx(curve(fork))
    assert nbcluster.load(fork.logdir).scalars == fork.scalars


@every_backend
@pytest.mark.wide_under("jax")
def test_a_fork_and_its_fork_leave_their_parent_alone(cluster, folder):
    parent = finish(cells := notebook(cluster), FIT, name="parent")
    before, weights = contents(folder), cells["model"].get_weights()
    fork = parent.fork(2, learning_rate=0.1, epochs=5)
    assert_follows(fork, 5, {2: 0.1})
    assert curve(fork)[:2] == curve(parent)[:2]
    second = fork.fork(3, learning_rate=0.001, name="gentle")
    assert_follows(second, 5, {2: 0.1, 3: 0.001})
    assert (fork.name, second.logdir.name, second.epoch) == ("parent-fork", "gentle", 5)

    assert before.items() <= contents(folder).items()
    np.testing.assert_equal(cells["model"].get_weights(), weights)
    assert float((fork.logdir / "files/last.txt").read_text()) == pytest.approx(curve(fork)[-1])
    for call, message in [
        (lambda: parent.fork(5), "has completed 4 epochs"),
        (lambda: parent.fork(4), "none to train. Give a new total, such as epochs=8"),
        (lambda: parent.fork(3, epochs=2), "For 2 more, give epochs=5"),
        (lambda: parent.fork("2"), "epoch must be a whole number"),
        (lambda: parent.fork(2, learning_rate=-1), "learning_rate must be a number"),
    ]:
        with pytest.raises(nbcluster.ClusterError, match=message):
            call()


@pytest.mark.parity
def test_an_epoch_that_is_gone_is_reached_by_replay_or_refused(cluster, folder, monkeypatch):
    """The parent's own change lies in the stretch that is trained again."""
    controls = {8: "Set(learning_rate=0.05)"}
    with dask.config.set({"nbcluster.store.keep": 0}):
        parent = finish(cells := notebook(cluster), steered(controls, epochs=5))
    same = parent.fork(3)
    assert_equal_weights(result(same)["model"], cells["model"])
    assert same.scalars == parent.scalars
    assert "No checkpoint of epoch 3 is kept" in notices(same)

    best = 1 + int(np.argmin(curve(parent)))
    # As on another cluster, which was never sent its inputs.
    monkeypatch.setattr(cluster._session.connection, "holds", lambda blobs: False)
    with pytest.raises(nbcluster.ClusterError, match=f"nearest epoch that works is {best}"):
        parent.fork(3)
    longer = parent.fork(5, epochs=6)
    expected = finish(whole := notebook(cluster), steered(controls, epochs=6))
    assert_equal_weights(result(longer)["model"], whole["model"])
    assert curve(longer) == curve(expected)


OWN_LOOP = """
optimizer, losses = model.optimizer, []
@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    return loss
for epoch in nbcluster.epochs(total, state=[model]):
    if epoch in rates:
        optimizer.learning_rate = rates[epoch]
    losses.append(np.mean([step(*batch) for batch in data]))
history = {"loss": losses}
"""


def own_loop_here(cluster, total, rates):
    (cells := notebook(cluster)).update(total=total, rates=rates)
    cells.local(OWN_LOOP)
    return cells["model"]


@pytest.mark.parity
def test_an_own_loop_is_forked_while_its_parent_is_paused_on_all_workers(cluster, folder):
    (cells := notebook(cluster)).update(total=4, rates={})
    parent = cells.start(OWN_LOOP, workers=3, step=True)
    parent.wait("paused", timeout=PATIENCE)
    # It belongs to the second epoch, which the fork does not share.
    parent.set(learning_rate=0.05)
    parent.step()
    parent.wait("paused", timeout=PATIENCE)
    fork = parent.fork(1, epochs=3)
    assert_equal_weights(result(fork)["model"], own_loop_here(cluster, 3, {}), 1e-4)
    assert (parent.state, parent.epoch) == ("paused", 2)
    parent.resume()
    cells.finish(parent)
    assert_equal_weights(cells["model"], own_loop_here(cluster, 4, {1: 0.05}), 1e-4)


COUNT = "import nbcluster\nfor epoch in nbcluster.epochs({}, state=[seen]): seen.append(epoch)"


def test_a_rate_that_cannot_be_set_fails_the_fork(cluster, folder):
    cells = Cells(cluster)
    cells["seen"] = []
    parent = finish(cells, COUNT.format(3), workers=1)
    with pytest.raises(nbcluster.RemoteError, match="learning rate cannot be set"):
        result(parent.fork(1, learning_rate=0.1))
    assert result(parent.fork(0, epochs=2))["seen"] == [0, 1]


def test_a_fork_is_as_long_as_its_parent_came_to_be_and_forks_go_back_further(cluster, folder):
    (cells := Cells(cluster))["seen"] = []
    first = cells.start(COUNT.format(3), workers=1, step=True, logdir=".")
    first.wait("paused", timeout=PATIENCE)
    first.step()
    first.wait("paused", timeout=PATIENCE)
    first.set(epochs=4)
    first.resume()
    cells.finish(first)
    assert result(fork := first.fork(3))["seen"] == [0, 1, 2, 3]
    assert result(fork.fork(1, epochs=2))["seen"] == [0, 1]
    assert fork.logdir.parent == folder

    resumed = finish(cells, COUNT.format(6), workers=1, resume=True, logdir=".")
    assert result(resumed.fork(1))["seen"] == list(range(6))
