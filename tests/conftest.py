import os
import random
import sys

# Before anything loads TensorFlow.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Dask's watch on itself takes a few percent of a core for each idle node.
os.environ["DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED"] = "False"
os.environ["DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL"] = "1s"
os.environ["DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL"] = "5s"
# Only the tests that restart a scheduler have runs wait for one.
os.environ["DASK_NBCLUSTER__RECOVERY__SCHEDULER"] = "0s"

import dask.config
import numpy as np
import pytest

import nbcluster
import nbcluster.settings

pytest.register_assert_rewrite("tests.support", "tests.support.parity")

from tests.support import BACKEND, Cells, Kernel  # noqa: E402


def pytest_itemcollected(item):
    for marker in list(item.iter_markers("wide_under")):
        backends, *cases = marker.args
        if BACKEND in backends.split() and (not cases or item.callspec.id in cases):
            item.add_marker(pytest.mark.wide)


def pytest_collection_modifyitems(config, items):
    """A process has one back end, so each has a run of its own."""

    def fits(item):
        # A case's own marker comes after its test's, which comes before its file's.
        marker = next((m for m in reversed(item.own_markers) if m.name == "backends"), None)
        marker = marker or item.get_closest_marker("backends")
        return BACKEND in (marker.args if marker else ["tensorflow"])

    config.hook.pytest_deselected(items=[item for item in items if not fits(item)])
    items[:] = filter(fits, items)


@pytest.fixture(scope="session")
def cluster():
    """Three local workers, with room to keep a warm trainer for every gang that the tests use."""
    with dask.config.set({"nbcluster.idle-trainers": 8}):
        started = nbcluster.connect(workers=3)
    with started:
        yield started


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The notebook's folder."""
    path = tmp_path / "notebook"
    path.mkdir()
    monkeypatch.chdir(path)
    monkeypatch.syspath_prepend(path)
    return path


@pytest.fixture
def every_epoch():
    """Each has a checkpoint, however short it is."""
    with dask.config.set({"nbcluster.checkpoint.share": 1}):
        yield


@pytest.fixture
def cells(cluster, folder):
    yield Cells(cluster)
    # A test that failed must not leave the next ones waiting behind its runs.
    for run in cluster.runs():
        if not run.state.ended:
            run._tracker.kill()


@pytest.fixture(scope="session")
def shared_kernel(cluster, tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as started:
        started.run("%load_ext nbcluster")
        started.run(f"%cluster connect {cluster.client.scheduler.address}")
        yield started


@pytest.fixture
def kernel(shared_kernel):
    """A real kernel that has joined the shared cluster, with no variables."""
    shared_kernel.run("%reset -f")
    return shared_kernel


@pytest.fixture(autouse=True)
def seeds_restored():
    """This process stands for many notebooks, and none may find the seeds that another has set."""
    yield
    random.seed()
    np.random.set_bit_generator(np.random.MT19937())
    if "keras" in sys.modules:
        from nbcluster.keras_compat import GLOBAL_SEED, GLOBAL_SEED_GENERATOR, global_state

        for name in (GLOBAL_SEED, GLOBAL_SEED_GENERATOR):
            global_state.set_global_attribute(name, None)
    if (tf := sys.modules.get("tensorflow")) and tf.compat.v1.get_seed(None)[0] is not None:
        tf.random.set_seed(None)
    if torch := sys.modules.get("torch"):
        torch.seed()
