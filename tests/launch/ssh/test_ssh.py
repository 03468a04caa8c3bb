"""`%cluster start ssh` in a real kernel, against a real sshd."""

import re
import sys

import pytest

from tests.launch import bare
from tests.launch.ssh_slurm_bed import (
    HOSTS,
    INFO,
    LEARNED,
    SSH_PORT,
    TRAIN,
    Site,
    crash_a_worker,
    port_of,
    start_bare_sshd,
    start_sshd,
)
from tests.support import wait_until

pytestmark = pytest.mark.launchers

NODE = "nbcluster.launch.node"
BUILDING = "sending nbcluster|getting uv|installing"
NAMES = f"sorted(w['name'] for w in {INFO}['workers'].values())"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("ssh")) as made:
        start_sshd(made)
        yield made


@pytest.fixture(scope="module")
def site_kernel(site):
    with site.kernel() as started:
        yield started


@pytest.fixture
def kernel(site, site_kernel):
    """Whatever a test does, it must leave nothing running."""
    yield site_kernel
    try:
        site_kernel.run("%cluster disconnect")
        wait_until(lambda: not site.launched())
    finally:
        site.sweep()


def test_a_cell_trains_on_hosts_that_come_and_go(site, kernel):
    line = f"""%cluster start ssh one, root@{HOSTS[1]}:{SSH_PORT} -n 1 three --time 1h \
        --setup "export GREETING='it is; set'" --scheduler-port 8786"""
    started = kernel.run(line)
    assert "Waiting for workers: 0 of 1 (starting on one)" in started.stdout
    assert "1h after its first worker joined" in started.stdout
    assert f"tls://{HOSTS[0]}:8786: 1 worker" in started.displays[0]["text/plain"]

    # Only TLS ports face the network, and no command line holds the key.
    assert kernel.value(f"{INFO}['address']") == f"tls://{HOSTS[0]}:8786"
    worker, nanny = kernel.value(f"[(a, w['nanny']) for a, w in {INFO}['workers'].items()]")[0]
    assert worker[:6] == nanny[:6] == "tls://"
    assert site.open_ports() == {8786, port_of(worker), port_of(nanny)}
    assert not site.launched("PRIVATE KEY")
    keyless = kernel.attempt(f"nbcluster.connect('{HOSTS[0]}:8786')")
    assert "answered and hung up" in keyless.traceback

    assert "4 workers need 4 hosts" in kernel.attempt("%cluster scale 4").traceback
    kernel.run("%cluster scale 2")
    assert kernel.value(NAMES) == ["one", f"root@{HOSTS[1]}:{SSH_PORT}"]
    kernel.run(TRAIN)
    assert kernel.value(f"(ranks, {LEARNED})") == (2, [2, -3])
    assert kernel.value("environment['GREETING']") == "it is; set"

    assert "with other flags" in kernel.attempt("%cluster start ssh three").traceback
    # Running the first line again goes back to its size, on the same scheduler.
    scheduler = kernel.value(f"{INFO}['id']")
    kernel.run(line)
    assert kernel.value(f"({INFO}['id'], {NAMES})") == (scheduler, ["one"])

    kernel.run("%cluster disconnect")
    assert not site.launched(NODE)
    assert not list(site.home.glob(".cache/nbcluster/*.json"))


def test_hosts_with_only_a_python_train_with_a_package_that_the_notebook_installs(site, kernel):
    path = {"PATH": f"{bare.BASE_PYTHON.parent}:/usr/bin:/bin"}
    hosts = start_bare_sshd(site, SSH_PORT + 1, bare.with_an_index(site.folder) | path)
    first = kernel.run(f"%cluster start ssh {hosts}").stdout
    assert re.search(BUILDING, first)
    built = bare.assert_it_runs_in_a_built_environment(kernel, site.folder, workers=2)
    assert built.is_relative_to(site.home / ".cache" / "nbcluster")
    kernel.run(TRAIN.replace("[-3.0]", "[-brought.VALUE]"))
    assert kernel.value(f"(ranks, {LEARNED})") == (2, [2, -3])

    kernel.run("%cluster disconnect")
    second = kernel.run(f"%cluster start ssh {hosts} -n 1").stdout
    assert not re.search(BUILDING, second)
    assert [path.name for path in built.parent.iterdir() if path.is_dir()] == [built.name]


def test_a_bare_host_with_no_index_says_so(site, kernel):
    home = {"HOME": site.folder / "empty"}
    hosts = start_bare_sshd(site, SSH_PORT + 2, home | bare.NO_INDEX)
    text = kernel.attempt(f"%cluster start ssh {hosts} -n 1 --python {bare.BASE_PYTHON}").traceback
    assert f"on {HOSTS[0]}:{SSH_PORT + 2}" in text
    assert "failed at getting uv. It needs a package index" in text
    assert not list(home["HOME"].glob(".cache/nbcluster/environments/*/"))


def test_a_cluster_outlives_its_connections_and_a_crash(site, kernel):
    kernel.run("%cluster start ssh one two")
    sessions = site.launched("sshd")
    assert len(sessions) >= 3
    for session in sessions:
        session.kill()
    crash_a_worker(site, kernel)
    kernel.run("%cluster scale 1")
    assert kernel.value(NAMES) == ["one"]
    wait_until(lambda: len(site.launched(NODE)) == 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"one {HOSTS[1]}:2", f"SSH to {HOSTS[1]}:2 failed"),
        ("one --key other_key", "one refused the login"),
        ("one --key other_key.pub", "A key cannot be used"),
        ("one --known-hosts /dev/null", "there is no file"),
        (f"localhost:{SSH_PORT}", f"Log in once with `ssh -p {SSH_PORT} localhost`"),
        ("one --python '/no/python; touch injected'", "give --python"),
        ("one --setup 'echo no such module; false'", "status 1. Its output ends:\nno such module"),
        ("one --interface ib7", "'ib7' is not a valid network interface"),
    ],
)
def test_a_failed_start_names_the_cause_and_leaves_nothing(site, kernel, words, message):
    assert message in kernel.attempt(f"%cluster start ssh {words}").traceback
    assert kernel.value("nbcluster.current()") is None


@pytest.mark.parametrize(("setup", "sign"), [("true", NODE), ("sleep 600", "sleep 600")])
def test_an_interrupted_start_leaves_nothing(site, kernel, setup, sign):
    reply = kernel.start(f"%cluster start ssh one two --setup '{setup}'")
    wait_until(lambda: len(site.launched(sign, but="bash")) >= 3)
    kernel.manager.interrupt_kernel()
    assert kernel.read(reply).error_name == "KeyboardInterrupt"
    assert kernel.value("nbcluster.current()") is None


@pytest.mark.wide
def test_python_starts_a_cluster_that_stops_at_its_time_limit(site, kernel):
    reply = kernel.run(
        f"cluster = nbcluster.start('ssh', hosts='one', time='12s', python={sys.executable!r})"
    )
    assert "Waiting for workers: 0 of 1" in reply.stderr
    wait_until(lambda: not site.launched())
    assert "--time limit" in kernel.attempt("cluster.scale(1)").traceback


@pytest.mark.wide
def test_a_killed_kernels_cluster_lasts_while_its_run_works_and_no_longer(site, kernel):
    alone, outlasted = site.folder / "alone", site.folder / "outlasted"
    with site.kernel() as doomed:
        rejoin = doomed.run("%cluster start ssh one --idle 4s").stdout.partition("rejoin with: ")[2]
        doomed.run(
            f"""
            %%cluster --background --step --strategy none --name orphan
            import os, time, nbcluster
            while not os.path.exists({str(alone)!r}):
                time.sleep(0.1)
            time.sleep(8)  # The work, which takes longer than the idle limit.
            os.mkdir({str(outlasted)!r})
            for epoch in nbcluster.epochs(3):
                pass
            os.rmdir({str(outlasted)!r})
            """
        )
        doomed.process.kill()
    assert "orphan" in kernel.run(rejoin).displays[0]["text/plain"]
    kernel.run("%cluster disconnect")
    alone.touch()
    # The run pauses after its first epoch, and nobody is there to resume it.
    wait_until(lambda: not site.launched())
    assert outlasted.exists()
