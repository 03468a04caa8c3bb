"""A kernel, a scheduler and workers of different releases. Only their metadata differs here."""

import pickle
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster

import nbcluster
from nbcluster import ClusterError
from nbcluster.cli import join, main
from nbcluster.client.connect.dialing import client_of
from nbcluster.cluster import releases, versions
from tests.support import PATIENCE, wait_until
from tests.support.served import Served

OURS = releases.installed()


def claiming(release, folder):
    """The variables under which a process finds that release installed."""
    (found := folder / release / f"nbcluster-{release}.dist-info").mkdir(parents=True)
    (found / "METADATA").write_text(f"Name: nbcluster\nVersion: {release}\n")
    return {"PYTHONPATH": str(found.parent)}


@pytest.mark.parametrize(
    ("theirs", "ours", "begins", "wanted", "restart"),
    [
        ("0.1.0", "0.2.0", "Upgrade it, as it is older.", "0.2.0", "it"),
        ("0.10.0", "0.9.1", "Upgrade the notebook, which is older.", "0.10.0", "its kernel"),
        (None, "0.2.0", "Install", "0.2.0", "it"),
    ],
)
def test_the_older_side_is_told_to_upgrade_and_how(theirs, ours, begins, wanted, restart):
    _, fix = releases.mismatch(theirs, ours, "the notebook")
    assert fix.startswith(begins)
    assert f"Install nbcluster {wanted} there (with `pip install .` in a checkout" in fix
    assert fix.endswith(f"restart {restart}.")
    assert "pip install nbcluster" not in fix


def test_a_newer_scheduler_sends_each_that_comes_to_upgrade_itself(tmp_path):
    with ExitStack() as stack:
        served = Served(stack, tmp_path)
        served.serve(**claiming("99.0", tmp_path))
        with pytest.raises(ClusterError, match=r"Upgrade the notebook.*nbcluster 99\.0 there"):
            nbcluster.connect(served.file)
        said = CliRunner().invoke(main, ["status", str(served.file)]).output
        assert re.search(r"(?s)Upgrade this machine.*`nbcluster doctor FILE`", said)
        with pytest.raises(ClusterError, match=r"does not fit.*Upgrade it.*nbcluster 99\.0 there"):
            join.join(served.file, "127.0.0.1", 0)


def test_a_machine_does_not_join_an_older_scheduler():
    with pytest.raises(ClusterError, match=f"Upgrade the scheduler.*nbcluster {OURS} there"):
        join._check_versions(versions.installed() | {"nbcluster": "0.1.0"})


@pytest.fixture(scope="module")
def stock():
    """The address of Dask's own scheduler, to which a notebook has connected."""
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as dask:
        nbcluster.connect(dask).close()
        yield dask.scheduler_address


def test_a_worker_of_another_release_ends_with_the_fix(stock, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", claiming("0.0.1", tmp_path)["PYTHONPATH"])
    loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    command = [sys.executable, "-m", "dask", "worker", stock, *loopback]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    fix = f"It has nbcluster 0.0.1, but the scheduler has {OURS}. Upgrade it"
    assert fix in done.stderr
    with client_of(stock) as client:
        assert fix in str(client.get_scheduler_logs())


def test_the_first_releases_plugin_loads_as_a_misfit():
    plugin = pickle.loads(b"\x80\x02cnbcluster.cluster.worker\nTrainerSupervisor\n)\x81.")
    assert (type(plugin), plugin.schedulers) == (releases.Misfit, "0.1.0")


def test_only_the_first_releases_kernel_is_told_by_the_scheduler(stock, capsys):
    said = []
    with client_of(stock) as ours, Client(stock, name="nbcluster", set_as_default=False):
        wait_until(lambda: said.append(capsys.readouterr().err) or "Upgrade" in "".join(said))
        ours.nthreads()
    text = "".join(said) + capsys.readouterr().err
    assert text.count(f"Your nbcluster is 0.1.0, and this cluster's is {OURS}. Upgrade yours") == 1
