"""Starting, joining and leaving clusters."""

import codecs
import json
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import dask.config
import psutil
import pytest
from distributed import Client
from distributed.utils import open_port

import nbcluster
from nbcluster import ClusterError, RemoteError
from nbcluster.protocol.events import Checkpointed
from tests.support import NO_FRAMEWORK, PATIENCE, Kernel, events_of, is_gone, wait_until
from tests.support.stock_dask import as_windows, dask_command


def trainers(worker):
    found = []
    for child in worker.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if "nbcluster.trainer" in child.cmdline() else []
    return found


def test_importing_loads_neither_tensorflow_nor_ipython():
    script = (
        "import sys, nbcluster; print(sorted({'tensorflow', 'IPython', 'dask'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
    assert (nbcluster.rank(), nbcluster.world_size(), list(nbcluster.epochs(2))) == (0, 1, [0, 1])


def test_a_stock_dask_cluster_from_empty_to_lost(folder, tmp_path):
    file = tmp_path / "scheduler.json"
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            dask_command("scheduler", "--port=0", "--scheduler-file", file, cwd=tmp_path)
        )
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        cluster = stack.enter_context(nbcluster.connect(file))
        with pytest.raises(ClusterError, match=r"no workers\. Start some with `dask worker"):
            cluster.submit("1")

        address = json.loads(file.read_text())["address"]
        worker = stack.enter_context(dask_command("worker", address, "--nworkers=2", cwd=tmp_path))
        wait_until(lambda: len(cluster._session.connection.workers()) == 2)
        assert nbcluster.connect(address.removeprefix("tcp://")) is cluster is nbcluster.current()
        result = cluster.submit("""
            import os, tensorflow as tf
            total = float(tf.distribute.get_strategy().reduce("SUM", 1.0, None))
            threads = os.environ.get("OMP_NUM_THREADS")
        """).result()
        assert (result["total"], result["threads"]) == (2, None)
        loaded = cluster.client.run(lambda: "tensorflow" in __import__("sys").modules)
        assert not any(loaded.values())

        cluster.close()
        wait_until(lambda: not trainers(worker))
        assert nbcluster.current() is None

        client = stack.enter_context(Client(address, set_as_default=False))
        cluster = stack.enter_context(nbcluster.connect(client))
        run = cluster.submit("import time; time.sleep(1000)")
        scheduler.kill()
        with pytest.raises(RemoteError, match="is not answering"):
            run.result(100)
        wait_until(lambda: not worker.is_running() or not trainers(worker))


SLOW_REPORTS = """
def dask_setup(worker):
    send = worker.batched_send
    worker.batched_send = lambda message: worker.loop.call_later(0.3, send, message)
"""


@pytest.mark.wide
def test_a_slow_worker_that_goes_by_its_host_s_name_counts_and_checkpoints(folder, tmp_path):
    file, preload = tmp_path / "scheduler.json", tmp_path / "slow_reports.py"
    preload.write_text(SLOW_REPORTS)
    port = open_port("127.0.0.1")
    listen = f"--listen-address=tcp://127.0.0.1:{port}", f"--contact-address=tcp://localhost:{port}"
    worker = "worker", "--scheduler-file", file, "--no-nanny", "--preload", preload
    with (
        dask_command("scheduler", "--port=0", "--scheduler-file", file, cwd=tmp_path),
        dask_command(*worker, cwd=tmp_path, listen=listen),
        Client(scheduler_file=str(file), set_as_default=False) as client,
    ):
        client.wait_for_workers(1, PATIENCE)
        with nbcluster.connect(client, workers=1) as cluster:
            run = cluster.submit("""
                import nbcluster, tensorflow as tf
                count = tf.Variable(0)
                for epoch in nbcluster.epochs(10**6, state=[count]):
                    count.assign(7)
            """)
            wait_until(lambda: run.state.ended or events_of(run, Checkpointed))
            assert int(run.checkpoint()[0]) == 7
            run._tracker.kill()


SLOW_SETUP = """
import time
from nbcluster.cluster.worker import plugin
plugin.visible_gpus = lambda: time.sleep(0.5) or []
"""


@pytest.mark.faults
def test_a_restarted_stock_scheduler_then_a_slow_worker_and_an_unfit_one(
    tmp_path,
):
    address = f"tcp://127.0.0.1:{(port := open_port('127.0.0.1'))}"
    (tmp_path / "slow_setup.py").write_text(SLOW_SETUP)
    with ExitStack() as stack:

        def start(*arguments, **variables):
            return stack.enter_context(dask_command(*arguments, cwd=tmp_path, **variables))

        stack.enter_context(dask.config.set({"nbcluster.connect-timeout": PATIENCE}))
        scheduler = start("scheduler", f"--port={port}")
        before = stack.enter_context(nbcluster.connect(address))
        scheduler.kill()
        wait_until(lambda: before.client.status != "running")
        start("scheduler", f"--port={port}")
        wait_until(lambda: before.client.status == "running")
        with pytest.raises(ClusterError, match=r"has restarted\. Run `%cluster connect` again"):
            before.submit("1")
        # A run's copy of its checkpoint stays within reach only if this is the error.
        with pytest.raises(ClusterError, match="has restarted"):
            before._session.connection.checkpoint("a run", hold=False)

        cluster = stack.enter_context(nbcluster.connect(address))
        unfit = start("worker", address, "--no-nanny", **as_windows(tmp_path))
        slow = "--preload", tmp_path / "slow_setup.py"
        start("worker", address, "--no-nanny", *slow, PYTHONPATH=NO_FRAMEWORK)
        wait_until(lambda: len(cluster.client.nthreads()) == 2)
        assert len(cluster._session.connection.workers()) == 1
        assert "does not fit this cluster. It runs Windows" in str(
            cluster.client.get_scheduler_logs()
        )
        assert not trainers(unfit)


def test_an_unreachable_scheduler_gets_its_fix():
    with socket.socket() as closed, dask.config.set({"nbcluster.connect-timeout": "0.5s"}):
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ClusterError, match=r"No Dask scheduler answered.*leave the address"):
            nbcluster.connect(f"127.0.0.1:{closed.getsockname()[1]}")


@pytest.mark.parametrize(
    ("target", "advice"),
    [
        ("http://127.0.0.1:8787/status", "looks like Dask's dashboard"),
        ("absent.json", "Cannot read absent.json: No such file"),
        ("notes.json", "neither a cluster file nor a scheduler file"),
        (42, "Cannot connect to a int"),
    ],
)
def test_a_wrong_target_gets_its_fix(folder, target, advice):
    (folder / "notes.json").write_text("[1]")
    with pytest.raises(ClusterError, match=advice):
        nbcluster.connect(target)


def test_a_scheduler_file_saved_on_windows(cluster, folder):
    text = json.dumps({"address": cluster.client.scheduler.address}, indent=1).replace("\n", "\r\n")
    (folder / "my cluster.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    with nbcluster.connect("my cluster.json") as second:
        assert len(second._session.connection.workers()) == 3


@pytest.mark.faults
def test_nothing_outlives_a_killed_kernel(folder, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    (scratch / "the user's own").touch()
    with Kernel(folder, DASK_TEMPORARY_DIRECTORY=str(scratch), PYTHONPATH=NO_FRAMEWORK) as kernel:
        kernel.run("%load_ext nbcluster")
        # One cluster, resized.
        kernel.run("%cluster connect -n 1\n%cluster connect -n 2\n%cluster connect")
        source = "%%cluster\nimport subprocess\nprint('started')\nsubprocess.run(['sleep', '1000'])"
        kernel.read(kernel.start(source), lambda reply: "started" in reply.stdout)
        wait_until(lambda: [p.name() for p in kernel.process.children(True)].count("sleep") == 2)
        family = kernel.process.children(recursive=True)
        nodes = [p for p in family if "nbcluster.launch.node.local" in p.cmdline()]
        listening = [c.laddr.ip for p in nodes for c in p.net_connections() if c.status == "LISTEN"]
        assert (len(nodes), set(listening)) == (3, {"127.0.0.1"})
        kernel.process.kill()
        wait_until(lambda: all(map(is_gone, family)), timeout=30)
    assert [path.name for path in scratch.iterdir()] == ["the user's own"]
