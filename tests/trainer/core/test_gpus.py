"""A GPU that goes unused gets a word, and NCCL gets the worker's own network."""

import os
from types import SimpleNamespace

import pytest

from nbcluster import nvidia
from nbcluster.protocol.orders import Placement
from nbcluster.trainer.core import gpus

CPU, ONE, TWO = ["CPU:0"], ["GPU:0"], ["GPU:0", "GPU:1"]


def order(given, framework="tensorflow", strategy="auto", peer="127.0.0.1:1"):
    spec = SimpleNamespace(framework=framework, strategy=strategy)
    return SimpleNamespace(spec=spec, placement=Placement("w", 0, gpus=given), rank=0, peers=[peer])


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    monkeypatch.setattr(nvidia, "PCI_DEVICES", tmp_path / "bus")


@pytest.mark.parametrize(
    ("given", "devices", "words"),
    [
        (order(("a",)), CPU, "the CPU, not its GPU. Run `pip install 'tensorflow[and-cuda]'`"),
        (order(("a",), "torch"), CPU, "Install a build of PyTorch for CUDA"),
        (order(("a", "b")), ONE, "only 1 of its 2 GPUs"),
        (order(()), CPU, "other workers have all of the GPUs"),
        (order(("a", "b")), TWO, None),
        (order(("a", "b"), "torch"), ONE, None),
        (order(("a", "b"), strategy="none"), ONE, None),
        (order(None), CPU, None),
    ],
)
def test_unused_gpus(given, devices, words):
    notice = gpus.unused(given, devices)
    assert words in notice if words else notice is None


def test_a_card_with_no_driver_unless_the_cpu_was_chosen(tmp_path):
    (slot := tmp_path / "bus" / "slot").mkdir(parents=True)
    (slot / "vendor").write_text("0x10de\n")
    (slot / "class").write_text("0x030200\n")
    assert "Install the driver" in gpus.unused(order(None), CPU)
    assert gpus.unused(order(None), ONE) is None
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    assert gpus.unused(order(None), CPU) is None


def test_nccl_takes_the_interface_of_the_workers_address(tmp_path, monkeypatch):
    def chosen(peer):
        gpus.claim(order(None, peer=peer))
        return os.environ.pop("NCCL_SOCKET_IFNAME", None)

    assert chosen("127.0.0.1:1") == "=lo"
    addresses = {"eth0": "192.0.2.1", "ib0:1": "198.51.100.1", "eth1": "fe80::1%eth1"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(gpus.psutil, "net_if_addrs", lambda: listed)
    assert (chosen("198.51.100.1:1"), chosen("[fe80::1]:1")) == ("=ib0", "=eth1")
    os.environ["NCCL_SOCKET_IFNAME"] = "own"
    assert chosen("192.0.2.1:1") == "own"
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=site\n")
    assert chosen("192.0.2.1:1") is None
