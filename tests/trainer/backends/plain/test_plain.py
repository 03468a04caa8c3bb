"""Ranks with no framework have controls, shared files and recovery like any others."""

import dask.config
import pytest

from nbcluster import RemoteError
from nbcluster.client.submit import frameworks
from tests.support import notices

pytestmark = pytest.mark.filterwarnings("ignore::nbcluster.ClusterWarning")


@pytest.fixture
def cells(cells, monkeypatch):
    """This process has loaded TensorFlow, and its gangs of three would have it too."""
    monkeypatch.setattr(frameworks, "framework_for", lambda *_: "none")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    return cells


def test_all_ranks_obey_a_control_and_read_what_rank_zero_wrote(cells):
    run = cells.start(
        """
        import sys, nbcluster, numpy as np
        assert "tensorflow" not in sys.modules
        if nbcluster.rank() == 0:
            open("draw", "w").write(str(np.random.random()))
        np.random.seed(0)
        assert float(open("draw").read()) < 1
        done = [epoch for epoch in nbcluster.epochs(9)]
        assert done == [0, 1, 2]
        """,
        workers=3,
        step=True,
    )
    run.wait("paused")
    run.set(epochs=3)
    run.resume()
    assert cells.finish(run).state == "finished"


def test_a_loop_goes_on_from_its_checkpoint(cells, tmp_path):
    cells["mark"] = str(tmp_path / "lost")
    with dask.config.set({"nbcluster.checkpoint.share": 1}):
        run = cells.remote(
            """
            import os, nbcluster, numpy as np
            draws = []
            for epoch in nbcluster.epochs(4, state=draws):
                if epoch == 2 and nbcluster.rank() == 1 and not os.path.exists(mark):
                    os.mkdir(mark)
                    os._exit(1)
                draws.append(np.random.random())
            """,
            workers=3,
            seed=5,
        )
    assert "goes on from its checkpoint" in notices(run)
    assert cells["draws"] == list(cells["np"].random.RandomState(5).random(4))


def test_ranks_that_part_ways_are_an_error_and_not_a_hang(cells):
    with pytest.raises(RemoteError, match="this line needs all ranks"):
        cells.remote("import nbcluster\nlist(nbcluster.epochs(3 - nbcluster.rank()))", workers=3)
