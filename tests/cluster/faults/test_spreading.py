"""Inputs on their way from worker to worker, when machines and links fail."""

import contextlib
import os
import signal
import subprocess

import dask.config
import numpy as np
import pytest

from tests.cluster.faults.bed import Bed
from tests.cluster.faults.cells import gangs, result
from tests.support import NO_FRAMEWORK, in_ci, wait_until

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600)]

SOURCE = "print(int(data.sum()))"


@pytest.fixture
def light(tmp_path, folder):
    (place := tmp_path / "bed").mkdir()
    impatient = {"DASK_NBCLUSTER__CONNECT_TIMEOUT": "2s"}
    with Bed(place, 3, PYTHONPATH=NO_FRAMEWORK, **impatient) as bed:
        cap = "qdisc add dev bridge root tbf rate 100mbit burst 256kb latency 50ms"
        subprocess.run(["tc", "-n", bed.network.name(1), *cap.split()], check=True)
        yield bed


@pytest.fixture
def data():
    return np.frombuffer(os.urandom(40_000_000), "uint8")


def arriving(bed):
    """By host: the bytes so far of a large blob."""
    found = {}
    for host in bed.workers:
        for draft in (bed.folder / f"disk-{host}").rglob("blobs/partial/*"):
            with contextlib.suppress(FileNotFoundError):
                found[host] = draft.stat().st_size
    return {host: size for host, size in found.items() if size > 2**20}


@pytest.mark.parametrize("fault", in_ci(["killed", "frozen", "all killed"], "killed"))
def test_the_worker_that_others_fetch_from_is_lost(light, data, fault):
    with dask.config.set({"nbcluster.stall-timeout": "5s"}):
        run = light.cluster.submit(SOURCE, {"data": data}, workers=(2, 3))
    sizes = wait_until(lambda: len(found := arriving(light)) == 3 and found)
    first = max(sizes, key=sizes.get)
    if fault == "frozen":
        light.signal(first, signal.SIGSTOP)
    else:
        for host in list(light.workers) if fault == "all killed" else [first]:
            light.kill(host)
        light.keep(2)
    result(run)
    assert gangs(run) == [3, 2]
    assert [int(run.logs(rank)) for rank in (0, 1)] == [data.sum()] * 2


@pytest.mark.wide
def test_workers_that_cannot_reach_one_another_fetch_from_the_scheduler(light, data):
    one, two, three = light.workers
    cut = light.network.cut
    with cut(one, two), cut(one, three), cut(two, three):
        runs = [light.cluster.submit(SOURCE, {"data": data}, workers=1) for _ in range(3)]
        for run in runs:
            result(run)
            assert int(run.logs()) == data.sum()
    logs = "".join((light.folder / f"host-{host}.log").read_text() for host in light.workers)
    assert "Could not fetch from the worker" in logs
