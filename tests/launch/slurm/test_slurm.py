"""`%cluster start slurm` in a real kernel, against a real Slurm."""

import pytest

from tests.launch import bare
from tests.launch.ssh_slurm_bed import (
    INFO,
    INTERFACE,
    LEARNED,
    TRAIN,
    Site,
    crash_a_worker,
    port_of,
    start_slurm,
)
from tests.support import PATIENCE, wait_until

pytestmark = pytest.mark.launchers

START = f"%cluster start slurm --interface {INTERFACE}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("slurm")) as made:
        # A folder whose name needs quoting.
        made.environment["DASK_JOBQUEUE__SLURM__SHARED_TEMP_DIRECTORY"] = str(shared(made))
        start_slurm(made)
        yield made


@pytest.fixture(scope="module")
def site_kernel(site):
    with site.kernel() as started:
        # These would hide our jobs from squeue and scancel.
        started.run("%env SQUEUE_PARTITION=short\n%env SCANCEL_PARTITION=short")
        yield started


@pytest.fixture
def kernel(site, site_kernel):
    """Whatever a test does, it must leave no job, process or key."""
    yield site_kernel
    try:
        site_kernel.run("%cluster disconnect")
        assert not jobs(site)
        wait_until(lambda: is_clean(site))
    finally:
        site.run("scancel", "--user=root")
        site.sweep()


def shared(site):
    return site.folder / "it's 100%j shared"


def jobs(site, columns="%T"):
    return site.run("squeue", "--noheader", f"--format={columns}").splitlines()


def is_clean(site):
    return not (site.launched() or jobs(site) or list(shared(site).glob("*")))


def interrupt_at(kernel, source, text):
    reply = kernel.read(kernel.start(source), until=lambda reply: text in reply.stdout)
    kernel.manager.interrupt_kernel()
    assert kernel.read(reply).error_name == "KeyboardInterrupt", reply


def test_a_cell_trains_on_jobs_that_come_and_go(site, kernel):
    kernel.run(
        f"""{START} -n 1 --partition main --account "a;b" --time 90m --cores 3 --memory 1.5G \
        --sbatch "comment=two words; $(touch injected)" --setup "export GREETING='it is; set'" """
    )
    assert jobs(site, "%P|%a|%l|%C|%m|%k") == [
        "main|a;b|1:30:00|3|1.50G|two words; $(touch injected)"
    ]

    # Only TLS ports face the network, and only the owner can read the key.
    worker, nanny = kernel.value(f"[(a, w['nanny']) for a, w in {INFO}['workers'].items()]")[0]
    addresses = [kernel.value(f"{INFO}['address']"), worker, nanny]
    assert all(address.startswith("tls://") for address in addresses)
    assert site.open_ports() == set(map(port_of, addresses))
    assert not site.launched("PRIVATE KEY")
    (key,) = shared(site).glob("*/key.pem")
    assert (key.stat().st_mode | key.parent.stat().st_mode) & 0o077 == 0

    crash_a_worker(site, kernel)

    # The node has room for two. An interrupted growth gives back what it had asked for.
    interrupt_at(kernel, "%cluster scale 3", "pending: Resources")
    wait_until(lambda: jobs(site) == ["RUNNING"])
    kernel.run("%cluster scale 2")
    kernel.run(TRAIN)
    assert kernel.value(f"(ranks, {LEARNED})") == (2, [2, -3])
    assert kernel.value("environment['GREETING']") == "it is; set"
    assert kernel.value("environment['SLURM_JOB_ID']") in jobs(site, "%i")

    kernel.run("%%cluster --background --name busy\nimport time; time.sleep(600)")
    assert "its workers run busy" in kernel.attempt("%cluster scale 1").traceback
    kernel.run("nbcluster.current().runs()[-1]._tracker.kill()")
    wait_until(lambda: kernel.value("nbcluster.current().runs()[-1].state.ended"))
    assert "1 worker." in kernel.run("%cluster scale 1").displays[0]["text/plain"]
    wait_until(lambda: jobs(site) == ["RUNNING"])


@pytest.mark.wide
def test_a_job_builds_an_environment_from_a_bare_python_that_has_no_pip(site, kernel):
    variables = " ".join(f"{k}={v}" for k, v in bare.with_an_index(site.folder).items())
    setup = f"unset PYTHONPATH; export PATH=/usr/bin:/bin {variables}"
    site.run(bare.BASE_PYTHON, "-m", "venv", "--without-pip", site.folder / "no-pip")
    started = kernel.run(f"{START} -n 1 --python {site.folder}/no-pip/bin/python --setup '{setup}'")
    assert "0 of 1 (1 installing" in started.stdout or "0 of 1 (1 getting uv" in started.stdout
    assert bare.assert_it_runs_in_a_built_environment(kernel, site.folder).is_relative_to(site.home)


def test_an_interrupted_wait_shows_the_reason_and_empties_the_queue(site, kernel):
    interrupt_at(kernel, f"{START} --partition closed", "0 of 2 (2 pending: PartitionDown)")
    assert is_clean(site)


@pytest.mark.parametrize(
    ("words", "messages"),
    [
        ("--partition 'main --hold'", ["invalid partition specified: main --hold"]),
        ("--partition short --time 1h", ["will not start job", ": Partition", "--time"]),
        (
            "-n 1 --gpus 2 --setup 'echo got $CUDA_VISIBLE_DEVICES; false'",
            ["ended (FAILED)", "got 0,1"],
        ),
    ],
)
def test_a_failed_start_names_the_cause_and_leaves_nothing(site, kernel, words, messages):
    traceback = kernel.attempt(f"{START} {words}").traceback
    assert all(message in traceback for message in messages), traceback
    assert not jobs(site)
    assert kernel.value("nbcluster.current()") is None


def test_a_lost_job_is_replaced_and_jobs_end_with_their_scheduler(site, kernel):
    kernel.run(f"{START} -n 1")
    (first,) = jobs(site, "%i")
    site.run("scancel", first)
    wait_until(lambda: not jobs(site))
    assert "1 worker." in kernel.run("%cluster scale 1").displays[0]["text/plain"]
    (scheduler,) = site.launched("nbcluster.launch.node")
    scheduler.kill()
    wait_until(lambda: not jobs(site))


def test_a_kernel_that_shuts_down_leaves_nothing(site):
    with site.kernel() as kernel:
        kernel.run(f"{START} -n 1 --idle 1h")
        kernel.manager.request_shutdown()
        kernel.manager.finish_shutdown(waittime=PATIENCE)
        wait_until(lambda: is_clean(site))


def test_a_killed_kernel_leaves_no_job_running_or_queued(site):
    with site.kernel() as kernel:
        reply = kernel.start(f"{START} --cores 6 --idle 5s")
        kernel.read(reply, until=lambda reply: "1 of 2" in reply.stdout)
        assert sorted(jobs(site)) == ["PENDING", "RUNNING"]
        kernel.process.kill()
        wait_until(lambda: is_clean(site))
