"""What an operator can read of a launch and its nodes."""

import logging
import signal
import socket

import pytest

from nbcluster import ClusterError
from nbcluster.client.connect.local import LocalNodes
from nbcluster.client.connect.sidecar import end
from nbcluster.launch.folder import LaunchFolder
from tests.support import PATIENCE, wait_until


def test_a_local_cluster_logs_why_it_replaces_a_worker_and_prints_nothing(caplog, capfd):
    caplog.set_level(logging.INFO, "nbcluster")
    nodes = LocalNodes(1)
    try:
        (first,) = nodes._workers
        first.process.kill()
        wait_until(lambda: [worker for worker in nodes._workers if worker.address != first.address])
        nodes.scale(0)
        log = (nodes._folder / "nodes.log").read_text()
    finally:
        nodes.close()
    assert f"Replacing {first.address}, which ended with status -9" in caplog.text
    assert f"INFO - Started a scheduler at {nodes.address}" in log
    assert log.count("INFO - Started a worker") == 2
    assert "INFO - Stopping: the notebook has released it" in log
    # Python prints a warning that no handler takes.
    assert {record.levelname for record in caplog.records} == {"INFO"}
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("reason", ["the notebook has told it to", "it got SIGTERM"])
def test_a_launched_node_logs_why_it_ends_and_never_its_key(reason, tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "nbcluster")
    (folder := LaunchFolder(str(tmp_path))).make()
    folder.start_scheduler(time=600, idle=600, interface="lo")
    scheduler, keys = folder.sidecar, folder.keys
    # The scheduler deletes its folder.
    (tmp_path / "log").hardlink_to(folder.path / "scheduler.log")
    if "SIGTERM" in reason:
        scheduler.process.send_signal(signal.SIGTERM)
        scheduler.process.wait(PATIENCE)
    end([scheduler])
    log = (tmp_path / "log").read_text()
    assert scheduler.process.returncode == 0
    assert f"Stopping: {reason}" in log
    assert f"Started the scheduler at {scheduler.address}" in caplog.text
    assert keys.key.splitlines()[1][48:] not in log + caplog.text


def test_a_failed_start_quotes_the_log_that_the_scheduler_has_deleted(tmp_path):
    (folder := LaunchFolder(str(tmp_path))).make()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        orders = {"time": 600, "idle": 600, "interface": "lo", "port": taken.getsockname()[1]}
        with pytest.raises(ClusterError, match=r"(?s)did not start.*in use"):
            folder.start_scheduler(**orders)
    assert not folder.path.exists()
    folder.close()
