"""Log folders as releases wrote them."""

import shutil
import sys

import numpy as np
import pytest

import nbcluster
from tests.client.stored.cells import curve, finish
from tests.release import FROZEN, STORED
from tests.release.stored_cell import CELL, SETUP

LOSSES = [3.643559455871582, 1.0853841304779053, 0.31012463569641113]


def test_a_folder_of_0_1_0_opens_as_curves():
    run = nbcluster.load(FROZEN / "log-folder")
    assert (run.state, run.epoch, run.logs()) == ("unknown", 2, "")
    assert run.scalars == {
        "train/epoch_loss": [(0, 0.5), (1, 0.25)],
        "validation/epoch_loss": [(0, 0.75), (1, 0.5)],
    }


def test_format_1_opens_whole_and_is_resumed(cells, folder):
    run = nbcluster.load(STORED)
    assert (run.name, run.state, run.epoch, run.logs()) == ("digits", "finished", 3, "training\n")
    assert curve(run) == LOSSES
    cells.local(SETUP)
    finish(cells, CELL.format(3), seed=7, workers=1)
    if (sys.version_info[:2], cells["keras"].__version__[:4]) == ((3, 11), "3.16"):
        weights = zip(run.checkpoint().get_weights(), cells["model"].get_weights(), strict=True)
        assert all(np.allclose(stored, trained, atol=1e-5) for stored, trained in weights)
    else:
        with pytest.raises(nbcluster.ClusterError, match=r"load its weights from .*epoch-0003"):
            run.checkpoint()

    unbroken = finish(cells, CELL.format(4), seed=7, workers=1)
    resumed = finish(cells, CELL.format(4), resume=shutil.copytree(STORED, folder / "copy"))
    assert cells["history"]["loss"][:3] == LOSSES
    assert curve(resumed) == pytest.approx(curve(unbroken), rel=1e-4)
