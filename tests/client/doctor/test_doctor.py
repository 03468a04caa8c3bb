"""`%cluster doctor` and the checks at connect, on real Dask nodes with unfit environments."""

import json
import os
import subprocess
import sys
import sysconfig
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask.config
import psutil
import pytest
from distributed import Client

import nbcluster
from nbcluster import ClusterError, ClusterWarning
from nbcluster.client.connect import preflight
from nbcluster.client.doctor import basics, examine
from nbcluster.cluster import versions
from tests.support import wait_until

OURS = versions.installed()
FIT = {name: OURS[name] for name in ("nbcluster", "tensorflow", "keras")}
GPU = "GPU-aa110000-1f2e-3d4c-5b6a-798877665544"
PASSWORD = "s3cr@t/word"
# Loads at once, and like a build without CUDA it finds no GPU.
STAND_INS = {
    "tensorflow": "class config: list_physical_devices = lambda kind: []",
    "keras": "",
    "torch": "class cuda: is_available = lambda: False",
}


def environment_with(folder, packages):
    """Variables under which `python -S` has Dask, and of our own packages only stand-ins."""
    folder.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("nbcluster", "tensorflow", "keras", "torch", "jax")):
            (folder / entry.name).symlink_to(entry)
    for name, version in packages.items():
        (info := folder / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if name in STAND_INS:
            (folder / f"{name}.py").write_text(STAND_INS[name])
    return {"PYTHONPATH": str(folder), "PATH": str(folder)}


@contextmanager
def node(*arguments, folder, variables, host="127.0.0.1", prefix=()):
    listen = ["--host", host, "--dashboard-address", f"{host}:0", "--no-dashboard"]
    command = [*prefix, sys.executable, "-S", "-m", "dask", *map(str, arguments), *listen]
    clean = {k: v for k, v in os.environ.items() if not k.lower().endswith(("_proxy", "_devices"))}
    variables = clean | {"DASK_TEMPORARY_DIRECTORY": str(folder)} | variables
    with subprocess.Popen(command, cwd=folder, env=variables, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


class Clinic:
    """A scheduler, and workers by name."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.processes = folder, stack, {}
        file = folder / "scheduler.json"
        variables = environment_with(folder / "scheduler", {"nbcluster": OURS["nbcluster"]})
        arguments = ("scheduler", "--port=0", "--scheduler-file", file)
        self.scheduler = stack.enter_context(node(*arguments, folder=folder, variables=variables))
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        self.client = stack.enter_context(Client(self.address, set_as_default=False))

    def add(self, name, packages, **variables):
        variables |= environment_with(self.folder / name, packages)
        arguments = ("worker", self.address, "--no-nanny", "--name", name)
        started = node(*arguments, folder=self.folder, variables=variables)
        self.processes[name] = self.stack.enter_context(started)

    def __getitem__(self, name):
        def address():
            workers = self.client.scheduler_info(n_workers=-1)["workers"]
            return next((at for at, worker in workers.items() if worker["name"] == name), None)

        return wait_until(address)


@pytest.fixture(scope="module")
def quick_tensorflow(tmp_path_factory):
    """This process's own trial finds the stand-ins too. One test loads the real TensorFlow."""
    folder = tmp_path_factory.mktemp("stand-ins")
    for name, source in STAND_INS.items():
        (folder / f"{name}.py").write_text(source)
    return str(folder)


@pytest.fixture
def check(quick_tensorflow, monkeypatch):
    def run(client):
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", quick_tensorflow)
            patch.setattr(basics, "modules_in_use", lambda: ["tensorflow", "keras"])
            return examine(client)

    return run


@pytest.fixture(scope="module")
def unfit(tmp_path_factory):
    with ExitStack() as stack:
        clinic = Clinic(tmp_path_factory.mktemp("unfit"), stack)
        clinic.add("bare", {}, https_proxy=f"http://ann:{PASSWORD}@127.0.0.1:9")
        clinic.add("old", FIT | {"keras": "3.1.0"}, CUDA_VISIBLE_DEVICES="0,1")
        smi = clinic.folder / "old" / "nvidia-smi"
        smi.write_text(f"#!/bin/sh\necho 'GPU 0: NVIDIA L4 (UUID: {GPU})'\n")
        smi.chmod(0o755)
        clinic.add("torch", {"nbcluster": OURS["nbcluster"], "torch": OURS.get("torch", "2.9.0")})
        clinic.client.wait_for_workers(3, timeout=100)
        yield clinic


def said_of(report, address):
    return "\n".join(
        f"{'Failure' if fault.is_fatal else 'Warning'}: {fault.problem} {fault.fix}"
        for where, fault in report.findings
        if where.address == address
    )


def test_connect_refuses_with_every_node_its_fix_and_the_way_to_the_doctor(unfit):
    with pytest.raises(ClusterError) as refusal:
        nbcluster.connect(unfit.address)
    text = str(refusal.value)
    assert f"On worker {unfit['bare']}: It has no nbcluster, but the notebook has" in text
    assert unfit["old"] not in text
    assert unfit["torch"] not in text
    assert f"`%cluster doctor {unfit.address}`" in text


def test_the_doctor_examines_a_cluster_that_connect_refuses(unfit, check):
    report = check(unfit.client)
    assert not report.ok
    assert "Failure: It has no nbcluster" in said_of(report, unfit["bare"])
    old = said_of(report, unfit["old"])
    assert "Failure: TensorFlow can use 0 of its 1 GPU. Run `pip install 'tensorflow[and" in old
    assert "Warning: CUDA_VISIBLE_DEVICES=0,1 gives it 1 GPU" in old
    assert "Warning: It gets 1 GPU where other workers get 0" in old
    assert "Failure" not in said_of(report, unfit["torch"]) + said_of(report, unfit.address)
    assert "could not be examined" not in str(report)
    for form in (str(report), report._repr_html_()):
        assert form.count("bit/s") == 3
        assert "http://***@127.0.0.1:9" in form
        assert "ann:" not in form
        assert "s3cr" not in form


def test_an_examination_leaves_no_port_open_and_no_framework_in_a_worker(unfit, check):
    def ports():
        sockets = [c for process in unfit.processes.values() for c in process.net_connections()]
        return {c.laddr for c in sockets if c.status == "LISTEN"}

    before = ports()
    check(unfit.client)
    wait_until(lambda: ports() <= before, timeout=10)
    loaded = unfit.client.run(eval, "{'tensorflow', 'torch'} & set(__import__('sys').modules)")
    assert not any(loaded.values())


@pytest.mark.faults
def test_from_no_workers_to_a_frozen_worker_and_a_frozen_scheduler(tmp_path, check):
    with ExitStack() as stack:
        clinic = Clinic(tmp_path, stack)
        assert "Warning: It has no workers" in said_of(check(clinic.client), clinic.address)
        clinic.add("old", FIT | {"keras": "3.1.0"})
        old = clinic["old"]
        with (
            dask.config.set({"nbcluster.ship.packages": False}),
            pytest.warns(ClusterWarning) as said,
        ):
            preflight.check(clinic.client)
        assert any(f"{old}: It has Keras 3.1.0" in str(warning.message) for warning in said)
        clinic.add("well", FIT)
        clinic.client.retire_workers([old])
        clinic.add("torch", {"nbcluster": OURS["nbcluster"], "torch": OURS.get("torch", "2.9.0")})
        well, torch = clinic["well"], clinic["torch"]

        clinic.processes["torch"].suspend()
        with dask.config.set({"nbcluster.connect-timeout": "1.5s"}):
            with pytest.warns(ClusterWarning, match=f"{torch}.*could not be examined"):
                preflight.check(clinic.client)
            report = check(clinic.client)
        assert "Failure: It could not be examined (no answer within 4.5 s)" in said_of(
            report, torch
        )
        assert "Failure" not in said_of(report, well)

        clinic.scheduler.suspend()
        stack.callback(clinic.scheduler.resume)
        limits = {"nbcluster.connect-timeout": "0.1s", "nbcluster.silence-timeout": "0.1s"}
        with dask.config.set(limits):
            assert "could not be examined" in said_of(check(clinic.client), clinic.address)
            with pytest.raises(ClusterError, match="is not answering"):
                preflight.check(clinic.client)
    assert not examine(clinic.client).ok


def test_a_healthy_cluster_connects_in_silence(cluster):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ClusterWarning)
        preflight.check(cluster.client)


@pytest.mark.wide
def test_the_magic_on_the_connected_cluster_with_the_real_tensorflow(kernel):
    [shown] = kernel.run("%cluster doctor").displays
    assert "and 3 workers: " in shown["text/plain"]
    assert "Failure" not in shown["text/plain"]
    assert shown["text/plain"].count(OURS["tensorflow"]) == 5
    assert shown["text/html"].count("bit/s") == 3


def test_the_magic_takes_a_target_and_stays_where_it_was_connected(kernel, unfit, quick_tensorflow):
    kernel.run("import nbcluster, os; before, path = nbcluster.current(), os.getenv('PYTHONPATH')")
    kernel.run(f"os.environ['PYTHONPATH'] = {quick_tensorflow!r}; head = {unfit.address!r}")
    try:
        [shown] = kernel.run("%cluster doctor head").displays
    finally:
        kernel.run("os.environ.pop('PYTHONPATH'); path and os.environ.update(PYTHONPATH=path)")
    assert f"Failure on worker {unfit['bare']}\n  It has no nbcluster" in shown["text/plain"]
    assert kernel.value("nbcluster.current() is before")
    assert "Cannot read" in kernel.attempt("%cluster doctor absent.json").traceback
