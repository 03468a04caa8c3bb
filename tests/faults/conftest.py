import dask.config
import pytest

from tests.faults.cells import Trials

# A checkpoint after every step, so that a test knows where its run resumes.
EVERY_STEP = {"nbcluster.checkpoint.share": 1, "nbcluster.checkpoint.interval": 0}


@pytest.fixture
def every_step():
    with dask.config.set(EVERY_STEP):
        yield


@pytest.fixture
def every_epoch():
    with dask.config.set({"nbcluster.checkpoint.share": 1}):
        yield


@pytest.fixture
def trials(cluster, folder, tmp_path):
    return Trials(cluster, tmp_path / "faults")
