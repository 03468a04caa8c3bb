"""The doctor's single checks, on this machine alone."""

import errno
import socket
import sys
import tomllib
from types import SimpleNamespace

import dask.config
import pytest

from nbcluster.client.doctor import accelerators, basics, examine, link_probes, network, probes
from nbcluster.client.doctor.asking import Node
from nbcluster.cluster import versions
from nbcluster.cluster.worker import devices
from nbcluster.protocol import tested
from tests.support import ROOT, wait_until

OURS = {"python": "3.11.7", "nbcluster": "1.0", "tensorflow": "2.22.0", "keras": "3.16.0"}
GPU = "GPU-aa110000-1f2e-3d4c-5b6a-798877665544"
ONE_GPU = """
import contextlib, os, pathlib, types
class config: list_physical_devices = lambda kind: [os.environ["CUDA_VISIBLE_DEVICES"]]
def device(name):
    pathlib.Path(__file__).with_name("used").write_text(os.environ["TF_FORCE_GPU_ALLOW_GROWTH"])
    return contextlib.nullcontext()
ones = list
class nn: conv2d = lambda *arguments: types.SimpleNamespace(numpy=list)
"""


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A folder that is this machine's PATH, PCI bus and frameworks."""
    for name in ("tensorflow", "keras", "torch"):
        (tmp_path / f"{name}.py").write_text(
            "class config: list_physical_devices = lambda kind: []\n"
            "class cuda: is_available = lambda: False"
        )
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path / "bus")
    ours = {name: version for name, version in versions.installed().items() if name != "torch"}
    monkeypatch.setattr(versions, "installed", lambda: ours)
    monkeypatch.setattr(basics, "modules_in_use", lambda: ["tensorflow", "keras"])
    with dask.config.set({"nbcluster.cache": "1 GB"}):
        yield tmp_path


def plug_in(machine, **files):
    (machine / "bus" / "slot").mkdir(parents=True)
    for name, text in files.items():
        (machine / "bus" / "slot" / name.rstrip("_")).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("change", "fatal", "words"),
    [
        ({"python": "3.11.2"}, [], ""),
        ({"python": "3.12.1"}, [True], "It runs Python 3.12, but the notebook runs 3.11"),
        ({"python": "3.1.1"}, [True], "It runs Python 3.1,"),
        ({"nbcluster": "0.9"}, [True], "Install nbcluster 1.0 there"),
        ({"tensorflow": "2.22.1"}, [False], "pip install tensorflow==2.22.0"),
        ({"tensorflow": "2.22.0+vendor"}, [], ""),
        ({"tensorflow": None, "tensorflow-cpu": "2.22.0"}, [], ""),
        ({"keras": None}, [False], "It has no Keras"),
    ],
)
def test_versions(change, fatal, words):
    pair = versions.read({"packages": OURS | change}), OURS, "the notebook"
    assert not list(versions.framework_faults(*pair))
    with dask.config.set({"nbcluster.ship.packages": False}):
        faults = [*versions.core_faults(*pair), *versions.framework_faults(*pair)]
    assert [fault.is_fatal for fault in faults] == fatal
    assert words in " ".join(f"{fault.problem} {fault.fix}" for fault in faults)


def test_the_versions_asked_for_are_those_that_the_package_requires():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    own, extras = project["project"]["dependencies"], project["project"]["optional-dependencies"]
    for name, series in tested.OLDEST.items():
        assert f"{name}>={tested.spelled(series)}" in extras.get(name, own)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("http://proxy.test:3128/", "http://proxy.test:3128"),
        ("http://ann:secret@proxy.test:3128", "http://***@proxy.test:3128"),
        (" ann:se@c/r#et@proxy.test \n", "***@proxy.test"),
        ("socks5://secret@[::1]:1080", "socks5://***@[::1]:1080"),
        ("proxy.test:3128:ann:secret", "(not shown: it is not a plain URL)"),
        ("http://proxy.test/?key=secret", "(not shown: it is not a plain URL)"),
    ],
)
def test_no_login_is_shown(value, shown):
    assert probes.hide_login("HTTPS_PROXY", value) == shown


def test_this_machine_alone(machine):
    report = examine(None)
    assert report.ok
    assert str(report).startswith("Examined this machine: no problems.")


def test_proxy_variables_that_disagree_and_text_that_stays_text(machine, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:2")
    monkeypatch.setenv("no_proxy", "<script>")
    report = examine(None)
    assert report.ok
    assert "HTTP_PROXY and http_proxy differ" in str(report)
    assert "&lt;script&gt;" in report._repr_html_()


def test_disks(machine, monkeypatch):
    with dask.config.set({"temporary-directory": str(machine / "<absent>")}):
        report = examine(None)
    assert not report.ok
    assert "<absent> (No such file or directory)" in str(report)
    assert "<absent>" not in report._repr_html_()
    with dask.config.set({"nbcluster.cache": "900 PB"}):
        assert "Its cache may grow to" in str(examine(None))
    with dask.config.set({"nbcluster.cache": "lots"}):
        assert "nbcluster.cache is 'lots', which is not a size" in str(examine(None))
    monkeypatch.setattr(basics, "LOW_DISK_BYTES", 2**62)
    assert "Warning on this machine\n  Only " in str(examine(None))


def test_the_fence_is_judged_by_what_it_does(machine, monkeypatch):
    def reject(listener):
        raise OSError(errno.ENOPROTOOPT, "Protocol not available")

    assert probes.why_unfiltered() == ""
    monkeypatch.setattr(probes, "_admit_only_127_0_0_1", reject)
    assert "Protocol not available" in probes.why_unfiltered()
    monkeypatch.setattr(probes, "_admit_only_127_0_0_1", lambda listener: None)
    report = examine(None)
    assert report.ok
    assert "collective port (its system ignores socket filters)" in str(report)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert probes.why_unfiltered() == "only Linux has socket filters"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ImportError('libm.so: too old')", "ImportError: libm.so: too old"),
        ("import os; os.kill(os.getpid(), 9)", "it was ended by SIGKILL"),
        ("raise OSError('via http://ann:secret@proxy.test')", "OSError: via ***@proxy.test"),
    ],
)
def test_a_tensorflow_that_does_not_load(machine, source, words):
    (machine / "tensorflow.py").write_text(source)
    report = examine(None)
    assert not report.ok
    assert f"TensorFlow does not work there: {words}." in str(report)


def test_a_tensorflow_that_hangs(machine, monkeypatch):
    monkeypatch.setattr(accelerators, "LOAD_SECONDS", 0.2)
    (machine / "tensorflow.py").write_text("import time; time.sleep(600)")
    assert "it was still loading after 0.2 s" in str(examine(None))


@pytest.mark.parametrize(("used", "verb"), [("1", "ran on"), ("9000", "sees"), ("[N/A]", "sees")])
def test_only_an_idle_gpu_is_computed_on(machine, used, verb):
    (machine / "tensorflow.py").write_text(ONE_GPU)
    (machine / "nvidia-smi").write_text(
        f"#!/bin/sh\n[ $1 = -L ] && echo 'GPU 0: NVIDIA L4 (UUID: {GPU})' || echo '{GPU}, {used}'"
    )
    (machine / "nvidia-smi").chmod(0o755)
    report = examine(None)
    assert report.ok
    assert f"1 GPU, TensorFlow {verb} 1" in str(report)
    assert (machine / "used").exists() == (verb == "ran on")


def test_one_framework_that_can_use_the_gpus_is_enough():
    def fatal(tensorflow, torch):
        trials = {"tensorflow": {"found": tensorflow}, "torch": {"found": torch}}
        return [fault.is_fatal for fault in accelerators._trial_faults(trials, [GPU], True)]

    assert (fatal(1, 1), fatal(0, 1), fatal(0, 0)) == ([], [False], [True, True])


def test_libraries_for_two_versions_of_cuda(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.syspath_prepend(site := machine / "site")
    for major in (12, 13):
        assert "write the same files" not in str(examine(None))
        (folder := site / f"nvidia_cudnn_cu{major}-9.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: nvidia-cudnn-cu{major}\nVersion: 9\n")
    assert "nvidia-cudnn-cu12 and nvidia-cudnn-cu13, which write the same" in str(examine(None))


def test_a_card_without_a_driver(machine, monkeypatch):
    plug_in(machine, vendor="0x10de", class_="0x030200")
    assert "has an NVIDIA card, but `nvidia-smi` shows no GPU" in str(examine(None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert "no problems" in str(examine(None))


def test_a_tpu_is_left_to_its_run(machine):
    plug_in(machine, vendor="0x1ae0", device="0x0063")
    (machine / "tensorflow.py").write_text("raise RuntimeError('the TPU is in use')")
    report = examine(None)
    assert report.ok
    assert "It has a TPU, but no framework that can use one" in str(report)


def test_a_slice_needs_one_worker_on_each_of_its_hosts():
    def problems(*workers):
        nodes = [Node("worker", str(at)) for at in range(len(workers))]
        found = basics.Inventory(Node("notebook"), nodes)
        found.facts = {node: {"ip": ip} for node, (ip, _) in zip(nodes, workers, strict=True)}
        hardware = {node: {"hosts": n} for node, (_, n) in zip(nodes, workers, strict=True)}
        return " ".join(fault.problem for _, fault in accelerators._slice_findings(found, hardware))

    assert problems(("a", 2), ("b", 2)) == problems(("a", 1), ("b", 0), ("c", None)) == ""
    assert "has 4 hosts, but the cluster has 2 workers" in problems(("a", 4), ("b", 4))
    assert "3 workers, 2 of them on a TPU" in problems(("a", 2), ("b", 2), ("c", None))
    assert "shares its TPU" in problems(("a", 1), ("a", 1))


def test_a_jax_notebook_is_not_asked_for_tensorflow(machine, monkeypatch):
    monkeypatch.setattr(basics, "modules_in_use", lambda: ["jax", "keras"])
    (machine / "tensorflow.py").write_text("raise ImportError")
    (machine / "jax.py").write_text("local_devices = list")
    assert "no problems" in str(examine(None))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert not (report := examine(None)).ok
    assert "JAX can use 0 of its 1 GPU" in str(report)
    with dask.config.set({"nbcluster.ship.packages": False}):
        (fault,) = versions.framework_faults({"keras": "3.16.0"}, OURS | {"jax": "1"}, "we", "jax")
    assert "It has no JAX" in fault.problem


def test_findings_that_compare_workers():
    here, first, second = Node("notebook"), Node("worker", "a"), Node("worker", "b")
    facts = probes.facts() | {"proxies": {}, "free": 2**50}
    found = basics.Inventory(here, [here, first, second], {here: OURS})
    found.facts = {
        here: facts | {"proxies": {"https_proxy": "http://proxy.test"}},
        first: facts | {"host": "one", "ip": "127.0.0.1", "proxies": {"https_proxy": "x"}},
        second: facts | {"host": "two", "ip": "192.0.2.1"},
    }
    [(node, fault)] = basics.quick_findings(found)
    assert (node, "loopback" in fault.problem) == (first, True)
    [(node, fault)] = basics.further_findings(found)
    assert (node, "https_proxy" in fault.fix) == (second, True)
    hardware = {first: {"gpus": [GPU]}, second: {"gpus": [GPU]}}
    [(node, fault)] = accelerators._share_findings(found, hardware)
    assert (node, "gets no GPU" in fault.problem) == (second, True)
    hardware = {node: {"gpus": ["GPU-a", "GPU-b", "GPU-c"]} for node in (first, second)}
    problems = [fault.problem for _, fault in accelerators._share_findings(found, hardware)]
    assert problems == ["No worker gets 1 of the GPUs that it sees."] * 2


@pytest.mark.parametrize("size", [2, 3, 4, 63, 64])
def test_every_worker_sends_and_takes_once_in_at_most_three_rounds(size):
    rounds = network.rounds(list(range(size)))
    assert len(rounds) <= 3
    for links in rounds:
        assert len({worker for link in links for worker in link}) == 2 * len(links)
    for end in (0, 1):
        assert sorted(link[end] for links in rounds for link in links) == list(range(size))


def test_the_trial_port_serves_only_the_token_and_closes_by_itself():
    worker = SimpleNamespace(ip="127.0.0.1")

    def greet(token, port):
        return link_probes.greet(token, [(worker.ip, port)], 30)[0]

    port = link_probes.listen("right", 600, worker)
    assert (greet("right", port), greet("wrong", port)) == ("", "something else answered")
    link_probes.close("right", port, worker)
    assert greet("right", port) == "connection refused"

    forgotten = link_probes.listen("right", 0.1, worker)

    def is_closed():
        with socket.socket() as caller:
            return caller.connect_ex((worker.ip, forgotten)) == errno.ECONNREFUSED

    wait_until(is_closed, timeout=30)
