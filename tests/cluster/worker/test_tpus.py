"""TPUs, as far as a machine with none can show: a stand-in PCI bus, and a file for a chip."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from nbcluster import ClusterError
from nbcluster.cluster.worker import devices
from nbcluster.launch.bare import build, bundle
from nbcluster.protocol import orders
from nbcluster.trainer.backends.jax import tpus
from tests.support.state_machine import Machine, notices, sent


@pytest.fixture
def bus(tmp_path, monkeypatch):
    (chip := tmp_path / "bus" / "chip").mkdir(parents=True)
    (chip / "vendor").write_text("0x1ae0\n")
    (chip / "device").write_text("0x006f\n")
    monkeypatch.setattr(devices, "PCI_DEVICES", chip.parent)
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    return chip.parent


@pytest.mark.parametrize(
    ("variables", "hosts"),
    [
        ({}, 0),
        ({"JAX_PLATFORMS": "cpu"}, None),
        ({"JAX_PLATFORMS": "tpu,cpu", "TPU_WORKER_HOSTNAMES": "localhost"}, 1),
        ({"TPU_WORKER_HOSTNAMES": "a.slice,b.slice"}, 2),
        ({"TPU_HOST_BOUNDS": "2,2,1", "TPU_WORKER_HOSTNAMES": "localhost"}, 4),
        ({"NBCLUSTER_TPU_HOSTS": "8", "TPU_HOST_BOUNDS": "nonsense"}, 8),
    ],
)
def test_a_slices_size_is_read_from_the_variables_alone(bus, variables, hosts):
    os.environ.update(variables)
    assert devices.tpu_hosts() == hosts


def cluster_of(workers, hosts):
    machine = Machine([])
    for worker in workers:
        machine.state.report(worker, orders.Joined(worker, [], 0, hosts))
    return machine


@pytest.mark.parametrize(("hosts", "asked"), [(4, None), (4, (1, 9)), (0, None)])
def test_a_jax_run_takes_the_whole_slice_and_waits_for_a_lost_host(hosts, asked):
    machine = cluster_of("abcd", hosts)
    assert sent(machine.submit("run", asked, framework="jax"), orders.Prepare) == list("abcd")
    machine.start()
    machine.state.worker_left("d")
    for worker in "abc":
        machine.finish(worker, "It was aborted.", blame="echo")
    assert "the run has 3 of 4" in notices(machine.log)[-1]
    joined = machine.state.report("e", orders.Joined("e", [], 0, hosts))
    assert sent(joined, orders.Prepare) == list("abce")


def test_only_a_jax_run_is_held_to_the_slice():
    with pytest.raises(ClusterError, match=r"slice has 4\. Use `-n 4`"):
        cluster_of("abcd", 4).submit("run", (2, 2), framework="jax")
    assert sent(cluster_of("abcd", 4).submit("run", (1, 1)), orders.Prepare) == ["a"]
    assert sent(cluster_of("ab", 1).submit("run", None, framework="jax"), orders.Prepare) == ["a"]


def order(size, *hosts):
    placement = SimpleNamespace(tpu_hosts=size)
    return SimpleNamespace(placement=placement, peers=[f"{h}:1" for h in hosts], rank=1)


def test_hosts_are_told_of_one_another_unless_the_service_has(bus):
    tpus.claim(order(2, "a", "b"))
    tpus.claim(order(2, "c", "d"))
    assert (os.environ["TPU_WORKER_HOSTNAMES"], os.environ["TPU_WORKER_ID"]) == ("a,b", "1")
    with pytest.raises(ClusterError, match="all of its 4 hosts, but the run has 2"):
        tpus.claim(order(4, "a", "b"))
    with pytest.raises(ClusterError, match="two of the run's workers are on one host"):
        tpus.claim(order(0, "a", "a"))


def test_a_process_that_holds_the_tpu_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tpus, "CHIP", re.compile(re.escape(str(chip := tmp_path / "accel0"))))
    monkeypatch.setattr(tpus, "RELEASE_SECONDS", 0)
    with (
        chip.open("w") as file,
        subprocess.Popen("cat", stdin=subprocess.PIPE, stdout=file) as cat,
        pytest.raises(ClusterError, match=rf"process {cat.pid} \(cat\) has it"),
    ):
        tpus.claim(order(1, "a"))
    tpus.claim(order(1, "a"))


def test_a_local_cluster_has_one_worker_and_its_kernel_keeps_off_the_tpu():
    source = """
import nbcluster, pytest
from nbcluster.client.connect import local
local.tpu_hosts = lambda: 0
with nbcluster.connect() as cluster, pytest.raises(nbcluster.ClusterError, match="one process"):
    import jax
    print(len(cluster.client.nthreads()), jax.config.jax_platforms)
    cluster.scale(2)
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True).split() == [
        "1",
        "cpu",
    ]


def test_a_bare_tpu_host_installs_jax_for_it(bus, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "modules_in_use", lambda: ["jax", "keras"])
    (file := tmp_path / "bundle.zip").write_bytes(bundle.Bundle().pack(with_source=False))
    builder, installed = build.Builder(file, with_frameworks=True), []
    monkeypatch.setattr(builder, "_install", lambda what, python, pins: installed.extend(pins))
    monkeypatch.setattr(build, "_PCI_DEVICES", bus)
    builder._add_frameworks("python")
    names = {pin.partition("==")[0] for pin in installed}
    assert names - {"torch"} == {"jax[tpu]", "jaxlib", "keras"}
