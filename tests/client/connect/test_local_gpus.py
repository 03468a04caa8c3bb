"""Local workers on a machine whose `nvidia-smi` is a stand-in."""

import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

import nbcluster
from nbcluster import ClusterWarning
from nbcluster.client.connect import gpu_memory
from nbcluster.client.connect.local import LocalNodes
from tests.support import NO_FRAMEWORK, notices


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    def plug_in(count, used=0):
        cards = "\n".join(f"GPU {n}: NVIDIA L4 (UUID: GPU-{n})" for n in range(count))
        memory = "\n".join(f"GPU-{n}, {used}, 1000" for n in range(count))
        smi = tmp_path / "nvidia-smi"
        smi.write_text(f"#!/bin/sh\n[ $1 = -L ] && echo '{cards}' || echo '{memory}'")
        smi.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", NO_FRAMEWORK)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return plug_in


@pytest.fixture
def no_processes(monkeypatch):
    monkeypatch.setattr(LocalNodes, "_spawn", lambda *arguments: Mock())
    monkeypatch.setattr(LocalNodes, "_replace", lambda *arguments: None)


def test_a_gpu_that_the_trainer_cannot_use_is_named_in_the_run(plug_in, folder):
    plug_in(1)
    with nbcluster.connect() as cluster, pytest.warns(ClusterWarning, match="the CPU, not its GPU"):
        cluster.submit("1").result()


@pytest.mark.wide
def test_two_workers_on_one_gpu_say_so_in_each_run(plug_in, folder):
    plug_in(1)
    with pytest.warns(ClusterWarning, match="train on the CPU"):
        cluster = nbcluster.connect(workers=2)
    with cluster:
        assert "this machine's 1 GPU" in notices(cluster.submit("1"))


@pytest.mark.parametrize(
    ("gpus", "used", "words"),
    [
        (1, 0, "train on the CPU, since more were started than this machine's 1 GPU"),
        (3, 0, "1 of this machine's 3 GPUs will stay idle"),
        (2, 950, "95% of the memory of GPU-. is taken already"),
    ],
)
def test_waste_is_named_at_connect(plug_in, no_processes, gpus, used, words):
    plug_in(gpus, used)
    with pytest.warns(ClusterWarning, match=words):
        LocalNodes(2).close()


@pytest.mark.parametrize(("given", "found"), [("", "true"), ("false", "false")])
def test_the_kernels_tensorflow_takes_memory_as_it_needs_it(given, found):
    name = "TF_FORCE_GPU_ALLOW_GROWTH"
    script = f"""
import os, nbcluster.client.connect.gpu_memory as ours
ours.take_only_as_needed()
os.system("echo ${name}")
"""
    environment = {name: given} if given else {}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).split() == [
        found.encode()
    ]


def test_pytorch_gives_back_what_it_has_cached_but_cuda_is_not_started_for_it(monkeypatch):
    for is_started in (False, True):
        cuda = Mock(is_initialized=Mock(return_value=is_started))
        monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
        gpu_memory.give_back()
        assert cuda.empty_cache.called == is_started
