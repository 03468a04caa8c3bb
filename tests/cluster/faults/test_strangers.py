"""What another host, or another user of a machine, can reach."""

import socket
import stat

import psutil
import pytest

import nbcluster
from tests.cluster.faults.cells import Trials, gated, result, saved_at
from tests.support import wait_until

pytestmark = [pytest.mark.faults, pytest.mark.timeout(600)]


def listening(processes):
    found = (c for process in processes for c in process.net_connections("tcp"))
    return {c.laddr.port for c in found if c.status == psutil.CONN_LISTEN}


def reaches(network, source, host, port):
    with network.on(source), socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((network.address(host), port)) == 0


def test_no_port_of_a_local_cluster_is_open_to_another_host(bed, folder, tmp_path):
    network = bed.network
    laptop, stranger = network.add_host(), network.add_host()
    before = set(psutil.Process().children())
    # The other tests' local cluster may be current, and would be returned again.
    with network.on(laptop), nbcluster.connect(workers=2, user="on a laptop") as cluster:
        trials = Trials(cluster, tmp_path / "faults")
        run = trials.start(gated(), "epoch-1")
        wait_until(lambda: trials.is_at("epoch-1"))
        nodes = set(psutil.Process().children()) - before
        trainers = [child for node in nodes for child in node.children(recursive=True)]
        with socket.create_server(("", 0)) as control:
            assert reaches(network, stranger, laptop, control.getsockname()[1])
        # psutil reads the sockets of this process's first thread, which is on the laptop.
        ports = listening([*nodes, *trainers])
        assert len(listening(trainers)) == 2
        assert [port for port in ports if reaches(network, stranger, laptop, port)] == []
        trials.open("epoch-1")
        result(run)


def test_the_collective_port_admits_the_gangs_hosts_alone(bed, hosts, every_epoch):
    run = hosts.start(gated(), "epoch-1")
    wait_until(lambda: saved_at(run) and "trainer" in run.logs(1))
    run.checkpoint()
    (first, trainer), (second, _) = (bed.trainer_of(run, rank) for rank in (0, 1))
    with bed.network.on(first):
        (port,) = listening([trainer])
    assert reaches(bed.network, second, first, port)
    assert not reaches(bed.network, bed.network.add_host(), first, port)
    assert not reaches(bed.network, 1, first, port)

    stores = [path for path in bed.folder.rglob("nbcluster-*") if path.is_dir()]
    assert len(stores) >= 3
    for store in (*stores, run._tracker.mirror._store().folder):
        assert stat.S_IMODE(store.stat().st_mode) == 0o700
    hosts.open("epoch-1")
    result(run)
