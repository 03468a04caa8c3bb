"""The NCCL trial on real workers, with stand-ins for the driver, the library and TensorFlow."""

import os

import pytest

import nbcluster
from nbcluster.client.doctor import examine, nccl, network
from tests.client.doctor.test_checks import ONE_GPU

# Its ranks meet at NCCL_COMM_ID and add up their numbers, as the library's do.
LIBRARIES = """
import ctypes, os, pathlib, socket, sys, time

class Library:
    def __getattr__(self, name):
        return lambda *arguments: 0

    def cuMemcpyHtoD_v2(self, memory, value, size):
        self.value = value._obj.value

    def cuMemcpyDtoH_v2(self, value, memory, size):
        value._obj.value = self.value

    def ncclCommInitRank(self, group, ranks, name, rank):
        assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"
        if rank == 1 and pathlib.Path(__file__).with_name("broken").exists():
            print("host:1:1 [0] shm.cc:1 NCCL WARN no space in /dev/shm", flush=True)
            return 2
        self.rank = rank

    def ncclAllReduce(self, *arguments):
        host, port = os.environ["NCCL_COMM_ID"].split(":")
        peer = socket.socket()
        if self.rank == 0:
            peer, _ = socket.create_server((host, int(port))).accept()
        while self.rank and peer.connect_ex((host, int(port))):
            time.sleep(0.01)
        peer.sendall(bytes([int(self.value)]))
        self.value += peer.recv(1)[0]

if "libnccl" in " ".join(sys.orig_argv):
    ctypes.CDLL = lambda name, library=Library(): library
"""
SMI = """#!/bin/sh
for n in 0 1; do [ $1 = -L ] && echo "GPU $n: L4 (UUID: GPU-$n)" || echo "GPU-$n, 0"; done
"""


@pytest.mark.workshop
def test_idle_gpus_sum_a_number_and_a_failure_is_blamed_on_its_worker(tmp_path, monkeypatch):
    files = {"sitecustomize.py": LIBRARIES, "nvidia-smi": SMI, "keras.py": ""}
    files["tensorflow.py"] = ONE_GPU.replace('[os.environ["CUDA_VISIBLE_DEVICES"]]', "[0, 1]")
    files["torch.py"] = "class cuda: is_available = lambda: False"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(network, "MEASURE_SECONDS", 0.05)
    with nbcluster.connect() as cluster:
        assert str(examine(cluster.client)).count("NCCL summed over 2") == 2

        (tmp_path / "broken").touch()
        monkeypatch.setattr(nccl, "SECONDS", 3)
        report = examine(cluster.client)
    [(_, fault)] = [finding for finding in report.findings if finding[1].is_fatal]
    assert "ncclCommInitRank failed with code 2: no space in /dev/shm" in fault.problem
    assert "NCCL summed" not in str(report)
