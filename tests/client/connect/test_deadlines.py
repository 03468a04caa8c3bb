"""A wrong port, a mistyped address or a silent peer ends in a message, and soon."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import dask.config
import pytest
from distributed import Client, SchedulerPlugin
from distributed.utils import open_port

import nbcluster
from nbcluster import ClusterError
from nbcluster.client.connect.sidecar import Sidecar, end
from nbcluster.client.connecting import resolve
from nbcluster.client.dask_client import in_time
from tests.support import ROOT, wait_until
from tests.support.stock_dask import dask_command

QUICK = {"nbcluster.connect-timeout": "0.3s"}


@contextmanager
def server(greeting=b"", answer=b""):
    """It holds every connection open."""

    def serve(peer):
        with peer, suppress(OSError):
            peer.sendall(greeting)
            while request := peer.recv(4096):
                if request.startswith(b"GET") and answer:
                    peer.sendall(answer)
                    return

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


class Deaf(SchedulerPlugin):
    async def start(self, scheduler):
        await scheduler.finished()


def test_the_dashboards_port_is_named_and_the_right_one_then_works(tmp_path):
    file, dashboard = tmp_path / "scheduler.json", f"127.0.0.1:{open_port('127.0.0.1')}"
    flags = "--port=0", "--scheduler-file", file
    with dask_command("scheduler", *flags, cwd=tmp_path, dashboard=dashboard, PYTHONPATH=str(ROOT)):
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        with dask.config.set(QUICK), pytest.raises(ClusterError) as caught:
            nbcluster.connect(dashboard)
        assert f"Dask's dashboard, not of its scheduler. Connect to {address}." in str(caught.value)
        with nbcluster.connect(address) as cluster:
            client: Client = cluster.client
            with dask.config.set(QUICK), pytest.raises(TimeoutError):
                in_time(client, lambda: client.register_plugin(Deaf()), "connect-timeout")


@pytest.mark.parametrize(
    ("peer", "advice"),
    [
        ({}, "No Dask scheduler answered at"),
        ({"answer": b"HTTP/1.1 404 Not Found\r\n\r\n"}, "is a web server"),
        ({"greeting": b"SSH-2.0-OpenSSH_9.2\r\n"}, "is an SSH server"),
    ],
)
def test_another_service_is_given_up_on(peer, advice):
    with server(**peer) as address, dask.config.set(QUICK), pytest.raises(ClusterError) as caught:
        nbcluster.connect(address)
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("tpc://head:8786", "cannot begin with tpc://. Did you mean tcp://head:8786?"),
        ("TCP://head:8786", "Did you mean tcp://head:8786?"),
        ("ssh://head", "Choose from: tcp, tls."),
        ("tcp:/head:8786", "Did you mean tcp://head:8786?"),
        ("tls//head:8786", "Did you mean tls://head:8786?"),
        ("tcp:\\\\head:8786", "Did you mean tcp://head:8786?"),
        ("head:87860", "'87860' in head:87860 is not a port"),
        ("tcp://head:port", "is not a port"),
    ],
)
def test_a_typo_is_named(typed, advice):
    with pytest.raises(ClusterError) as caught:
        resolve(typed)
    assert advice in str(caught.value)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("head", "tcp://head:8786"),
        ("[::1]", "tcp://[::1]:8786"),
        ("tls://[::1]:1/", "tls://[::1]:1"),
    ],
)
def test_an_address_is_completed(typed, meant):
    assert resolve(typed) == meant


def test_a_process_that_never_comes_up_is_ended(tmp_path):
    (tmp_path / "stuck.py").write_text("import time; time.sleep(1000)")
    sidecar = Sidecar(["stuck"], tmp_path / "log", env={"PYTHONPATH": str(tmp_path)})
    with (
        dask.config.set({"nbcluster.start-timeout": "0.2s"}),
        pytest.raises(ClusterError) as caught,
    ):
        sidecar.await_address("scheduler")
    assert "did not start within 0.2 s" in str(caught.value)
    assert sidecar.process.returncode is not None
    end([sidecar])
