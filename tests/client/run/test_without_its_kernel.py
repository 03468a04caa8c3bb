"""What becomes of a long run, and of a sweep's trials, once their kernel has gone."""

from contextlib import ExitStack
from types import SimpleNamespace

import dask.config
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nbcluster
from nbcluster import ClusterError, ClusterWarning
from nbcluster.cluster.scheduler import event_log
from tests.support import PATIENCE, notices, wait_until


@pytest.fixture
def kernels(cluster, folder):
    """Each call stands for a new kernel of one user."""
    with ExitStack() as stack:
        address = cluster.client.scheduler.address
        yield lambda: stack.enter_context(nbcluster.connect(address, user=folder.parent.name))


@pytest.fixture
def short_memory(cluster):
    def set_limits(limits):
        from nbcluster.cluster.scheduler import event_log

        event_log.RECENT_EVENTS, event_log.MOST_POINTS = limits

    cluster.client.run_on_scheduler(set_limits, (8, 40))
    yield
    cluster.client.run_on_scheduler(set_limits, (event_log.RECENT_EVENTS, event_log.MOST_POINTS))


def test_attaching_to_a_thinned_run_loses_no_point_that_was_on_disk(kernels, short_memory):
    first = kernels()
    source = """
import nbcluster, tensorflow as tf
for epoch in nbcluster.epochs(9):
    for step in range(100 * epoch, 100 * epoch + 100):
        tf.summary.scalar("x", 99 if step == 57 else step % 7, step=step)
"""
    run = first.submit(source, workers=1, step=True)
    while run.wait("paused", timeout=PATIENCE) == "paused" and run.epoch < 8:
        run.step()
    wait_until(lambda: len(run.scalars["x"]) == 800)
    first.close()

    again = kernels().attach()
    again.resume()
    assert again.wait(timeout=PATIENCE) == "finished"
    assert "has thinned this long run's older points" in notices(again)
    points = again.scalars["x"]
    assert len(points) < 900
    assert {(0, 0), (57, 99), (899, 3)} <= set(points)
    on_disk = EventAccumulator(str(again.logdir)).Reload().Scalars("x")
    assert [point.step for point in on_disk] == list(range(900))


def test_a_dead_kernels_trial_is_attached_to_or_else_stopped(kernels, cluster):
    def states():
        runs = cluster._session.connection.summaries()
        return SimpleNamespace(**{run.name.replace(".", ""): run.state for run in runs})

    first = kernels()
    source = "import nbcluster\nfor _ in nbcluster.epochs(10**9): twice = 2 * n"
    with dask.config.set({"nbcluster.recovery.wait": "2s"}):
        first.submit(source, name="left", sweep={"n": [1, 2]})
        wait_until(lambda: len(first.runs()) == 2)
    for run in first.runs():
        run.wait("running", timeout=PATIENCE)
        run.pause()
        run.wait("paused", timeout=PATIENCE)
    second = nbcluster.connect(cluster.client, user=first._session.user)
    with pytest.raises(ClusterError, match=r"left is a sweep.*left.1 \(paused\), left.2"):
        second.attach("left")
    trial = second.attach("left.2")
    first.close()

    wait_until(lambda: states().left1 == "stopped")
    assert states().left2 == "paused"
    trial.stop()
    assert trial.result(PATIENCE)["twice"] == 4
    with second, pytest.warns(ClusterWarning, match="for lack of a kernel"):
        assert second.attach("left.1").result(PATIENCE)["twice"] == 2
