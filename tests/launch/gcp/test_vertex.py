"""`%cluster start vertex` in a real kernel, with Google's real client and a stand-in service."""

import json
import signal
import socket
from importlib import import_module

import pytest
import uv
import yaml
from grpc import StatusCode

import nbcluster
from nbcluster.launch.bare.commands import STOCK_IMAGE
from nbcluster.launch.gcp.machines import MACHINES
from tests.launch import bare
from tests.launch.cloud_support import (
    INFO,
    assert_it_trains,
    cloud_kernel,
    interrupt,
    local_leftovers,
    outlive_the_kernel,
    refusal,
    start_until,
)
from tests.support import is_gone, wait_until

pytestmark = pytest.mark.launchers

START = (
    "%cluster start vertex --project my-project --region europe-west4 --network lab "
    "--image images.test/nbcluster:1 --interface lo"
)
OUTAGE = (StatusCode.UNAVAILABLE, "Try again")


@pytest.fixture
def vertex(tmp_path):
    # Importing Google's types is too slow for every collection of the tests.
    with import_module("tests.launch.gcp.vertex_bed").StandIn(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def warm_kernel(tmp_path_factory):
    with cloud_kernel(tmp_path_factory.mktemp("notebook")) as started:
        yield started


@pytest.fixture
def kernel(warm_kernel, vertex):
    warm_kernel.run(f"%env VERTEX_STAND_IN={vertex.address}")
    yield warm_kernel
    warm_kernel.run("%cluster disconnect")
    assert_nothing_is_left(vertex, warm_kernel)


def assert_nothing_is_left(vertex, kernel):
    assert not vertex.live_jobs()
    assert not local_leftovers(kernel)


def test_a_cell_trains_on_the_replicas(vertex, kernel):
    kernel.run(f"{START} -n 2 --machine-type g2-standard-24 --spot --time 2h")
    spec = vertex.job.message.job_spec
    assert spec.network == "projects/1234/global/networks/lab"
    assert (spec.scheduling.strategy.name, spec.scheduling.timeout.seconds) == ("SPOT", 7320)
    machines = [(pool.replica_count, pool.machine_spec) for pool in spec.worker_pool_specs]
    assert [(n, m.accelerator_type.name, m.accelerator_count) for n, m in machines] == [
        (1, "NVIDIA_L4", 2)
    ] * 2
    assert kernel.value(f"{INFO}['address']").startswith("tls://127.0.0.1:")

    for size in (1, 3):
        assert f"start again with -n {size}" in refusal(kernel, f"%cluster scale {size}")
    assert_it_trains(kernel, workers=2)

    kernel.run("%cluster disconnect")
    assert vertex.job.state == "CANCELLED"
    assert [replica.returncode for replica in vertex.job.replicas] == [143, 143]


@pytest.mark.wide
def test_each_host_of_a_tpu_slice_joins(vertex, kernel):
    kernel.run(f"{START} -n 4 --machine-type ct5lp-hightpu-4t")
    (pool,) = vertex.job.message.job_spec.worker_pool_specs
    assert (pool.replica_count, pool.machine_spec.tpu_topology) == (1, "4x4")
    assert kernel.value(f"len({INFO}['workers'])") == 4


@pytest.mark.wide
def test_replicas_of_the_stock_image_build_their_environment(vertex, kernel, tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    (programs / "uv").symlink_to(uv.find_uv_bin())
    image = bare.with_an_index(tmp_path) | {"PATH": f"{bare.BASE_PYTHON.parent}:{programs}"}
    monkeypatch.setitem(import_module("tests.launch.gcp.vertex_bed").IMAGES, STOCK_IMAGE, image)
    kernel.run(f"{START.replace('--image images.test/nbcluster:1', '')} -n 1")
    # Google states no limit, so nbcluster's own files come from the scheduler.
    assert len(str(vertex.job.message.job_spec)) < 2**15
    bare.assert_it_runs_in_a_built_environment(kernel, tmp_path)


def test_googles_client_takes_every_machine_and_way_to_get_it():
    from google.cloud.aiplatform_v1 import CustomJob

    flags = {"project": "my-project", "region": "us-east5", "image": "a/b"}
    flags["network"] = "projects/my-project/regions/us-east5/networkAttachments/lab"
    ways = [{"spot": True}, {"flex_start": True}, {"reservation": "ours", "zone": "us-east5-b"}]
    for machine in MACHINES.values():
        for way in ways if "vertex" in machine.services else []:
            if (machine.needs and not way.keys() & machine.needs) or not machine.chips:
                continue
            if "flex_start" in way and machine.chip.startswith(("T4", "V100", "TPU")):
                continue
            text = nbcluster.start("vertex", dry_run=True, machine_type=machine.name, **flags | way)
            spec = CustomJob.from_json(json.dumps(yaml.safe_load(text))).job_spec
            assert spec.worker_pool_specs[0].machine_spec.accelerator_count == machine.gpus
            assert spec.psc_interface_config.network_attachment == flags["network"]


def test_a_queued_job_outlasts_an_outage_and_ends_at_an_interrupt(vertex, kernel):
    vertex.has_room = False
    shared = START.replace(" lab ", " projects/host-project/global/networks/lab ")
    reply = start_until(kernel, shared, "the job is QUEUED")
    assert vertex.job.message.job_spec.network == "projects/5678/global/networks/lab"
    vertex.refusals = {"GetCustomJob": [OUTAGE], "CancelCustomJob": [OUTAGE]}
    kernel.read(reply, until=lambda reply: "QUEUED" in reply.stdout.partition("Try again")[2])
    interrupt(kernel, reply)
    assert vertex.job.state == "CANCELLED"
    assert_nothing_is_left(vertex, kernel)


def test_a_job_whose_submission_was_not_answered_is_found_and_cancelled(vertex, kernel):
    vertex.has_room = False
    vertex.lost_answers = {"CreateCustomJob": [(StatusCode.DEADLINE_EXCEEDED, "Too slow")]}
    assert "did not answer: Too slow" in refusal(kernel, START)
    assert vertex.job.state == "CANCELLED"


def test_a_failed_job_fails_the_start_and_names_its_log(vertex, kernel):
    message = refusal(kernel, START.replace("nbcluster:1", "python:3"))
    assert "FAILED: The replica exited with a non-zero status of 1" in message
    number = vertex.job.message.name.rpartition("/")[2]
    assert f"custom-jobs stream-logs {number} --project=my-project --region=europe-west4" in message
    assert_nothing_is_left(vertex, kernel)


def test_refusals_name_the_cause_and_leave_nothing(vertex, kernel):
    assert "needs an image that exists" in refusal(kernel, START.replace("nbcluster:1", "typo"))
    assert "Check --project" in refusal(kernel, START.replace("my-project", "their-project"))
    vertex.refusals = {"CreateCustomJob": [(StatusCode.RESOURCE_EXHAUSTED, "No L4 quota.")]}
    assert "No L4 quota. Ask for more quota" in refusal(kernel, START)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal(kernel, f"{START} --scheduler-port {taken.getsockname()[1]}")
    kernel.run("%env VERTEX_STAND_IN=")
    assert "gcloud auth application-default login" in refusal(kernel, START)
    assert not vertex.jobs
    assert_nothing_is_left(vertex, kernel)


def test_a_refused_cancel_gives_the_command_and_the_workers_end_anyway(vertex, kernel):
    kernel.run(f"{START} -n 1")
    vertex.refusals = {"CancelCustomJob": [(StatusCode.PERMISSION_DENIED, "Not yours")] * 9}
    assert "gcloud ai custom-jobs cancel" in refusal(kernel, "%cluster disconnect")
    wait_until(lambda: vertex.job.state == "SUCCEEDED")


@pytest.mark.wide
def test_a_dead_kernels_job_stays_while_in_use_and_then_ends(vertex, tmp_path):
    outlive_the_kernel(cloud_kernel(tmp_path, VERTEX_STAND_IN=vertex.address), START)
    wait_until(lambda: vertex.job.state in ("SUCCEEDED", "CANCELLED"))


@pytest.mark.wide
def test_a_dead_kernels_job_leaves_the_queue(vertex, tmp_path):
    vertex.has_room = False
    with cloud_kernel(tmp_path, VERTEX_STAND_IN=vertex.address) as doomed:
        start_until(doomed, f"{START} --idle 5s", "Waiting for workers")
        (scheduler,) = doomed.process.children()
        doomed.process.send_signal(signal.SIGKILL)
    wait_until(lambda: vertex.job.state == "CANCELLED" and is_gone(scheduler))


def test_replicas_end_when_the_notebooks_whole_machine_is_lost(vertex, kernel):
    kernel.run(f"{START} -n 1")
    (scheduler,) = kernel.process.children()
    scheduler.kill()
    wait_until(lambda: vertex.job.state == "SUCCEEDED")
