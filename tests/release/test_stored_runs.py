"""Log folders as releases wrote them."""

import shutil
import sys

import numpy as np
import pytest

import nbcluster
from tests.client.stored.cells import curve, finish
from tests.release import FROZEN, ON_BACKEND, STORED
from tests.release.stored_cell import CELL, SETUP
from tests.support import BACKEND, every_backend

LOSSES = {
    "tensorflow": [3.643559455871582, 1.0853841304779053, 0.31012463569641113],
    "jax": [6.771069049835205, 3.795539379119873, 1.956909418106079],
    "torch": [3.6149239540100098, 1.4516301155090332, 0.4751666188240051],
}


def test_a_folder_of_0_1_0_opens_as_curves():
    run = nbcluster.load(FROZEN / "log-folder")
    assert (run.state, run.epoch, run.logs()) == ("unknown", 2, "")
    assert run.scalars == {
        "train/epoch_loss": [(0, 0.5), (1, 0.25)],
        "validation/epoch_loss": [(0, 0.75), (1, 0.5)],
    }


@every_backend
def test_format_1_opens_whole_and_is_resumed(cells, folder):
    stored, losses = ON_BACKEND.get(BACKEND, STORED), LOSSES[BACKEND]
    run = nbcluster.load(stored)
    assert (run.name, run.state, run.epoch, run.logs()) == ("digits", "finished", 3, "training\n")
    assert curve(run) == losses
    cells.local(SETUP)
    finish(cells, CELL.format(3), seed=7, workers=1)
    if (sys.version_info[:2], cells["keras"].__version__[:4]) == ((3, 11), "3.16"):
        weights = zip(run.checkpoint().get_weights(), cells["model"].get_weights(), strict=True)
        assert all(np.allclose(*pair, atol=1e-5) for pair in weights)
    else:
        with pytest.raises(nbcluster.ClusterError, match=r"load its weights from .*epoch-0003"):
            run.checkpoint()

    unbroken = finish(cells, CELL.format(4), seed=7, workers=1)
    resumed = finish(cells, CELL.format(4), resume=shutil.copytree(stored, folder / "copy"))
    assert cells["history"]["loss"][:3] == losses
    assert curve(resumed) == pytest.approx(curve(unbroken), rel=1e-4)
