"""What the scheduler carries and hears as a gang grows."""

import numpy as np
import pytest

import nbcluster
from nbcluster.trainer.core import pacing
from tests.support import Cells, parity
from tests.support.sockets import socket_bytes

SIZE = 24_000_000


def carried(cluster):
    """Bytes into the scheduler, and out of it."""
    return np.sum([counts for _, *counts in cluster.client.run_on_scheduler(socket_bytes)], 0)


def new_data():
    return np.frombuffer(np.random.default_rng().bytes(SIZE), "uint8")


def test_data_passes_through_the_scheduler_once(cells):
    cells["data"], before = new_data(), carried(cells.cluster)
    run = cells.remote("print(int(data.sum()))", workers=3)
    assert [int(run.logs(rank)) for rank in range(3)] == [cells["data"].sum()] * 3
    assert (carried(cells.cluster) - before) / SIZE == pytest.approx([1, 1], abs=0.1)


def test_separate_runs_on_the_same_data_share_that_copy(cells, tmp_path):
    cells["data"], before = new_data(), carried(cells.cluster)
    source = f"""
    import os, time
    os.mkdir(f"{tmp_path}/met-{{os.getpid()}}")
    while sum(name.startswith("met") for name in os.listdir("{tmp_path}")) < 3:
        time.sleep(0.01)
    total = int(data.sum())
    """
    for run in [cells.start(source, workers=1) for _ in range(3)]:
        cells.finish(run)
        assert cells.pop("total") == cells["data"].sum()
    assert (carried(cells.cluster) - before) / SIZE == pytest.approx([1, 1], abs=0.1)


@pytest.mark.parametrize("ranks", [3, 16, 128])
def test_the_other_ranks_together_report_as_often_as_one(ranks):
    now = 0.0
    pace = pacing.Pace(pacing.shared(0.2, ranks)._seconds, lambda: now)
    assert all(pace.take() for _ in range(pacing.BURST))
    sent = 0
    for tick in range(10_000):
        now = tick * 0.2
        sent += pace.take()
    assert sent * (ranks - 1) == pytest.approx(10_000, rel=0.02)


@pytest.mark.wide
def test_text_that_is_held_back_all_arrives(cells):
    source = "import time\nfor n in range(60): print(n); time.sleep(0.04)"
    run = cells.remote(source, workers=3)
    assert [run.logs(rank).split() for rank in range(3)] == [list(map(str, range(60)))] * 3


@pytest.mark.wide
@pytest.mark.timeout(900)
def test_keras_on_8_ranks_gives_one_processs_weights(folder):
    # The last batch has one row, so seven ranks have none.
    body = "out = fit(classifier(keras.optimizers.Adam(0.01, global_clipnorm=0.5)), x, y, epochs=3)"
    with nbcluster.connect(workers=8, user="eight") as cluster:
        cells = Cells(cluster)
        run = cells.remote(parity.program(body), workers=8)
        assert len(run._tracker.record.ranks) == 8
    ours, stock = cells["out"], parity.on_one_process(body)
    for got, expected in zip(ours["weights"], stock["weights"], strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    for name, expected in stock["history"].items():
        np.testing.assert_allclose(ours["history"][name], expected, atol=1e-5)
