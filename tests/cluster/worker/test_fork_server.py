"""Trainers are forked from a process that has imported the framework, and share nothing else."""

import os
from functools import partial
from pathlib import Path

import dask.config
import psutil
import pytest

import nbcluster
from nbcluster import RemoteError
from tests.support import NO_FRAMEWORK, PATIENCE, is_gone, wait_until
from tests.support.stock_dask import dask_command

WHO = "import os; pid, parent = os.getpid(), os.getppid()"
LEAVE_TRACES = """
import builtins, os, random, signal, sys, keras, numpy as np, tensorflow as tf
os.environ["SECRET"] = builtins.secret = keras.secret = sys.modules["secret"] = "ana's"
open("secret.txt", "w").write("ana's")
keras.config.set_floatx("float64")
keras.utils.set_random_seed(7)
"""
LOOK = """
import builtins, os, signal, sys, keras, psutil, tempfile, uuid, numpy as np, random
import tensorflow as tf
traces = [
    "SECRET" in os.environ, hasattr(builtins, "secret"), hasattr(keras, "secret"),
    "secret" in sys.modules, os.path.exists("secret.txt"), keras.config.floatx() != "float32",
]
# The op that takes no seed of ours shows the generator inside TensorFlow.
draws = [
    random.random(), np.random.random(), np.random.default_rng().random(), uuid.uuid4(),
    float(tf.random.normal([])),
    float(tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float64)[0]),
    int(keras.random.SeedGenerator().state[0]), os.path.basename(tempfile.mktemp()),
]
handler, sockets = signal.getsignal(signal.SIGCHLD), len(psutil.Process().net_connections("unix"))
"""


def trainer(cluster, source="", **flags):
    found = cluster.submit(f"{WHO}\n{source}", workers=1, **flags).result(PATIENCE)
    return psutil.Process(found["pid"]), psutil.Process(found["parent"])


def new_trainer(cluster, source=""):
    """Another number of devices makes another gang."""
    new_trainer.devices = getattr(new_trainer, "devices", 1) + 1
    with dask.config.set({"nbcluster.cpu-devices": new_trainer.devices}):
        return trainer(cluster, source)


@pytest.fixture
def start(folder, monkeypatch):
    def start(on_import=""):
        monkeypatch.setenv("PYTHONPATH", NO_FRAMEWORK)
        monkeypatch.setenv("ON_IMPORT", on_import)
        return nbcluster.connect(workers=1, user=f"test of {folder.parent.name}")

    return start


def test_nothing_of_one_user_reaches_anothers_trainer(cluster, folder):
    def as_user(name, source):
        with nbcluster.connect(cluster.client.scheduler.address, user=name) as own:
            found = own.submit(f"{WHO}\n{source}", workers=1).result(PATIENCE)
        Path("secret.txt").unlink(missing_ok=True)
        return found

    ana, bo, cy = as_user("ana", LEAVE_TRACES), as_user("bo", LOOK), as_user("cy", LOOK)
    assert len({ana["pid"], bo["pid"], cy["pid"]}) == 3
    assert ana["parent"] == bo["parent"] == cy["parent"]
    assert not any(bo["traces"] + cy["traces"])
    assert [a for a, b in zip(bo["draws"], cy["draws"], strict=True) if a == b] == []
    # Its one socket to the worker, and none of the server's or of another trainer's.
    assert (bo["handler"], bo["sockets"]) == (0, 1)


def test_a_server_serves_until_it_dies_or_its_surroundings_change(start, tmp_path):
    with start() as cluster:
        (first, server), (second, same) = trainer(cluster), new_trainer(cluster)
        assert (same, first != second) == (server, True)
        assert os.getsid(first.pid) == first.pid

        server.kill()
        wait_until(lambda: is_gone(server))
        assert trainer(cluster)[0] == first
        _, successor = new_trainer(cluster)
        with pytest.raises(RemoteError, match=r"Its trainer on \S+ ended\."):
            trainer(cluster, "os._exit(3)", max_restarts=0)

        cluster.client.run(exec, "import os; os.environ['NEW'] = 'set'")
        _, third = new_trainer(cluster, "assert os.environ['NEW'] == 'set'")
        cluster.client.run(exec, f"import sys; sys.path.append({str(tmp_path)!r})")
        (tmp_path / "installed-1.0.dist-info").mkdir()
        _, fourth = new_trainer(cluster)
        assert len({server, successor, third, fourth}) == 4
        # With the last of its trainers.
        new_trainer(cluster)
        wait_until(lambda: is_gone(successor))


@pytest.mark.faults
def test_a_frozen_server_is_replaced(start):
    with start() as cluster, dask.config.set({"nbcluster.stall-timeout": "2s"}):
        _, server = trainer(cluster)
        server.suspend()
        with pytest.warns(nbcluster.ClusterWarning, match="frozen for 2 s"):
            _, successor = new_trainer(cluster)
        assert successor != server
        assert is_gone(server)


def test_a_server_that_cannot_fork_safely_becomes_the_trainer(start):
    on_import = "import threading, time; threading.Thread(target=time.sleep, args=[999]).start()"
    with start(on_import) as cluster:
        has_it = "import threading; assert any('sleep' in t.name for t in threading.enumerate())"
        (first, parent), (second, same) = trainer(cluster, has_it), new_trainer(cluster, has_it)
        (worker,) = cluster.client.run(os.getpid).values()
        assert (parent.pid, same.pid, first != second) == (worker, worker, True)
        with pytest.raises(RemoteError, match="exited with code 3"):
            trainer(cluster, "os._exit(3)", max_restarts=0)


def test_a_failed_import_is_shown_to_the_user_and_not_tried_again(start):
    with (
        start("raise ImportError('no such library')") as cluster,
        pytest.raises(RemoteError, match=r"(?s)exited with code 1.*no such library$"),
    ):
        trainer(cluster)


def test_a_stock_worker_ends_at_sigterm_with_its_server_and_trainer(folder, tmp_path):
    file = tmp_path / "scheduler.json"
    node = partial(dask_command, cwd=tmp_path, PYTHONPATH=NO_FRAMEWORK)
    with (
        node("scheduler", "--port=0", "--scheduler-file", file),
        node("worker", "--no-nanny", "--scheduler-file", file) as worker,
    ):
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        with nbcluster.connect(file) as cluster:
            wait_until(lambda: cluster.client.run(lambda: 1) and worker.children())
            family = [worker, *trainer(cluster)]
            worker.terminate()
            wait_until(lambda: all(map(is_gone, family)))


def test_a_trainer_that_cannot_be_started_says_why(start):
    no_descriptors = """
from nbcluster.cluster.worker.fork_server import ForkServer
def fail(*_): raise OSError(24, "Too many open files")
ForkServer.fork = fail
"""
    with start() as cluster:
        cluster.client.run(exec, no_descriptors, {})
        with pytest.raises(RemoteError, match=r"could not start.*Too many open files"):
            trainer(cluster, max_restarts=0)
