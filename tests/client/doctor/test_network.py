"""The doctor on bad networks, made of network namespaces, and on a large cluster."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from nbcluster.client.doctor import link_probes, network
from nbcluster.client.doctor.asking import Node
from nbcluster.client.doctor.basics import Inventory
from tests.client.doctor.test_doctor import FIT, environment_with, node
from tests.support import PATIENCE

pytestmark = pytest.mark.faults

HUB, *HOSTS = (f"10.78.0.{number}" for number in range(1, 5))
SCHEDULER = f"tcp://{HUB}:8786"
A, B, C = (f"worker tcp://{host}:9000" for host in HOSTS)
EXAMINE = f"""
import os, sys
from distributed import Client
from nbcluster.client.doctor import examine
os.environ["PYTHONPATH"] = sys.argv[1]
with Client("{SCHEDULER}", timeout=100) as client:
    client.wait_for_workers(3, timeout=100)
    print(examine(client))
"""


def run(command):
    subprocess.run(command.split(), check=True)


def space(host):
    return f"nbcluster-doctor-{os.getpid()}-{host}"


def inside(host):
    return shutil.which("ip"), "netns", "exec", space(host)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Gives the report on three workers, each on a host of its own, on one switch."""
    folder = tmp_path_factory.mktemp("hosts")
    variables = environment_with(folder / "packages", FIT)
    with ExitStack() as stack:
        for host in (HUB, *HOSTS):
            run(f"ip netns add {space(host)}")
            stack.callback(run, f"ip netns delete {space(host)}")
        run(f"ip -n {space(HUB)} link add wire type bridge")
        for index, host in enumerate(HOSTS):
            hub = f"ip -n {space(HUB)} link"
            run(f"{hub} add port{index} type veth peer name wire netns {space(host)}")
            run(f"{hub} set port{index} master wire up")
        for host in (HUB, *HOSTS):
            run(f"ip -n {space(host)} address add {host}/24 dev wire")
            run(f"ip -n {space(host)} link set lo up")
            run(f"ip -n {space(host)} link set wire up")
            worker = ("worker", SCHEDULER, "--no-nanny", "--worker-port=9000")
            arguments = ("scheduler",) if host == HUB else worker
            stack.enter_context(
                node(*arguments, folder=folder, variables=variables, host=host, prefix=inside(host))
            )
        command = [*inside(HUB), sys.executable, "-c", EXAMINE, variables["PYTHONPATH"]]
        yield lambda: subprocess.check_output(command, text=True, timeout=PATIENCE)


def test_a_slow_link_is_measured_and_gets_its_fix(report):
    queue = f"tc -n {space(HOSTS[0])} qdisc"
    run(f"{queue} add dev wire root tbf rate 20mbit burst 32kb latency 50ms")
    try:
        text = report()
    finally:
        run(f"{queue} delete dev wire root")
    assert "Failure" not in text
    assert re.search(f"Warning on .*{B}.*\n  It receives less than 500 Mbit/s.*\n.*--sync-", text)
    # A busy machine can lower the figure, but nothing may raise it over the cap.
    assert 0 < float(re.search(rf"{A} +{B} +([\d.]+) Mbit/s", text)[1]) < 22


def test_a_pair_that_cannot_reach_each_other_is_named(report):
    # Frames to this hardware address vanish, as they would at a firewall.
    neighbour = f"ip -n {space(HOSTS[0])} neighbour"
    run(f"{neighbour} replace {HOSTS[2]} lladdr 02:00:00:00:00:99 dev wire nud permanent")
    try:
        text = report()
    finally:
        run(f"{neighbour} delete {HOSTS[2]} dev wire")
    assert text.count("Failure on") == 2
    assert f"Failure on {C}\n  It cannot be reached from {A} (timed out)." in text
    assert f"Failure on {A}\n  It cannot be reached from {C} (timed out)." in text
    assert re.search(rf"{B} +{C} +[\d.]+ .bit/s", text)


def test_a_link_that_drops_large_packets_is_named(report):
    wire = f"tc -n {space(HOSTS[1])}"
    # Of what it sends to one peer, only small packets fit this bucket.
    run(f"{wire} qdisc add dev wire root handle 1: htb")
    try:
        run(f"{wire} class add dev wire parent 1: classid 1:1 htb rate 1gbit quantum 1500")
        run(f"{wire} qdisc add dev wire parent 1:1 tbf rate 10mbit burst 600 latency 50ms")
        run(f"{wire} filter add dev wire parent 1: u32 match ip dst {HOSTS[2]} flowid 1:1")
        text = report()
    finally:
        run(f"{wire} qdisc delete dev wire root")
    assert f"Failure on {C}\n  It reaches {B}, but no bulk data arrives" in text


def test_the_network_trial_among_64_workers(monkeypatch):
    """Real ports and all 4,032 calls, but threads for workers: 64 processes swamp a small host."""

    def run_probe(where, probe, *arguments):
        takes_worker = probe in (link_probes.listen, link_probes.close)
        worker = [SimpleNamespace(ip="127.0.0.1")] if takes_worker else []
        return threads.submit(probe, *arguments, *worker)

    monkeypatch.setattr(network, "MEASURE_SECONDS", 0.01)
    workers = [Node("worker", str(number)) for number in range(64)]
    found = Inventory(Node("notebook"), workers, facts={w: {"ip": "127.0.0.1"} for w in workers})
    with ThreadPoolExecutor(2) as threads:
        findings, links = network.examine(SimpleNamespace(run=run_probe), found, PATIENCE)
    assert findings == []
    assert [sender for sender, _, _ in links.rows] == list(map(str, workers))
