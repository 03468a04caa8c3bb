import dask.config
import pytest

from tests.cluster.faults.bed import Bed
from tests.cluster.faults.cells import Trials, gated

# A checkpoint after every step, so that a test knows where its run resumes.
EVERY_STEP = {"nbcluster.checkpoint.share": 1, "nbcluster.checkpoint.interval": 0}


@pytest.fixture
def every_step():
    with dask.config.set(EVERY_STEP):
        yield


@pytest.fixture(scope="package")
def shared_bed(tmp_path_factory):
    with Bed(tmp_path_factory.mktemp("bed"), workers=2) as started:
        yield started


@pytest.fixture
def bed(shared_bed):
    """Two workers, each on a host of its own."""
    shared_bed.keep(2)
    yield shared_bed
    for run in shared_bed.cluster.runs():
        run._tracker.kill()


@pytest.fixture
def hosts(bed, folder, tmp_path):
    return Trials(bed.cluster, tmp_path / "faults")


@pytest.fixture(scope="package")
def undisturbed(shared_bed, tmp_path_factory):
    shared_bed.keep(2)
    folder = tmp_path_factory.mktemp("undisturbed")
    return Trials(shared_bed.cluster, folder / "faults").finish(gated(), logdir=folder)


@pytest.fixture
def trials(cluster, folder, tmp_path):
    return Trials(cluster, tmp_path / "faults")
