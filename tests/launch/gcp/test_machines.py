"""The cloud launchers' flags and dry runs, which need no server."""

import re
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import nbcluster
from nbcluster.launch.gcp.machines import MACHINES, find
from nbcluster.launch.kubernetes.reasons import deployment_reason, pod_reason
from nbcluster.protocol.errors import ClusterError
from tests.support import ROOT

IMAGE = "images.test/nbcluster:1"
NEEDED = {
    "kubernetes": {"image": IMAGE},
    "gke": {"image": IMAGE},
    "vertex": {"image": IMAGE, "project": "my-project", "region": "us-east5", "network": "lab"},
}
ATTACHMENT = "projects/my-project/regions/us-east5/networkAttachments/lab"
both = pytest.mark.parametrize("kind", ["gke", "vertex"])


def submitted(kind, **flags):
    """The last object of a dry run, which holds the workers."""
    text = nbcluster.start(kind, dry_run=True, **NEEDED[kind] | flags)
    return list(yaml.safe_load_all(re.sub(r"nbcluster-[0-9a-f]{8}", "NAME", text)))[-1]


def refusal(kind, **flags):
    with pytest.raises(ClusterError) as caught:
        submitted(kind, **flags)
    return str(caught.value)


@pytest.mark.parametrize(
    ("machine", "gpus", "label", "enum"),
    [
        ("a3-highgpu-2g", 2, "nvidia-h100-80gb", "NVIDIA_H100_80GB"),
        ("a3-megagpu-8g", 8, "nvidia-h100-mega-80gb", "NVIDIA_H100_MEGA_80GB"),
        ("a3-ultragpu-8g", 8, "nvidia-h200-141gb", "NVIDIA_H200_141GB"),
        ("a4-highgpu-8g", 8, "nvidia-b200", "NVIDIA_B200"),
        ("n1-standard-8+2xt4", 2, "nvidia-tesla-t4", "NVIDIA_TESLA_T4"),
        ("n1-standard-32+4xv100", 4, "nvidia-tesla-v100", "NVIDIA_TESLA_V100"),
        ("a2-highgpu-4g", 4, "nvidia-tesla-a100", "NVIDIA_TESLA_A100"),
        ("a2-ultragpu-1g", 1, "nvidia-a100-80gb", "NVIDIA_A100_80GB"),
        ("g2-standard-32", 1, "nvidia-l4", "NVIDIA_L4"),
        ("g2-standard-48", 4, "nvidia-l4", "NVIDIA_L4"),
    ],
)
def test_a_machine_type_brings_its_gpus(machine, gpus, label, enum):
    pod = submitted("gke", machine_type=machine, spot=True)["spec"]["worker"]["spec"]
    assert pod["nodeSelector"]["cloud.google.com/gke-accelerator"] == label
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": str(gpus)}
    job = submitted("vertex", machine_type=machine, spot=True, network=ATTACHMENT, workers=5)
    instance = machine.partition("+")[0]
    assert pod["nodeSelector"]["node.kubernetes.io/instance-type"] == instance
    spec = {"machineType": instance, "acceleratorType": enum, "acceleratorCount": gpus}
    pools = job["jobSpec"]["workerPoolSpecs"]
    assert [(pool["replicaCount"], pool["machineSpec"]) for pool in pools] == [(1, spec), (4, spec)]


def test_a_tpu_is_one_replica_with_a_topology():
    (pool,) = submitted("vertex", machine_type="ct5lp-hightpu-8t")["jobSpec"]["workerPoolSpecs"]
    assert pool["machineSpec"] == {"machineType": "ct5lp-hightpu-8t", "tpuTopology": "2x4"}


@pytest.mark.parametrize(("hosts", "topology"), [(1, "2x2"), (4, "4x4"), (32, "8x16")])
def test_the_number_of_workers_chooses_a_slice(hosts, topology):
    flags = {"machine_type": "ct6e-standard-4t", "workers": hosts}
    told = {"name": "NBCLUSTER_TPU_HOSTS", "value": str(hosts)}
    (pool,) = submitted("vertex", **flags)["jobSpec"]["workerPoolSpecs"]
    assert (pool["replicaCount"], pool["machineSpec"]["tpuTopology"]) == (1, topology)
    assert told in pool["containerSpec"]["env"]
    workers = submitted("gke", **flags)["spec"]["worker"]
    assert workers["replicas"] == hosts
    assert workers["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == topology
    assert told in workers["spec"]["containers"][0]["env"]


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("a3-highgpu-6g", "a3-highgpu-4g"),
        ("a3-higpu-8g", "a3-highgpu-8g"),
        ("a3-megagpu-4g", "a3-megagpu-8g"),
        ("a2-ultragpu-16g", "a2-ultragpu-8g"),
        ("a2highgpu2g", "a2-highgpu-2g"),
        ("g2-standard-64", "g2-standard-48"),
        ("g2", "g2-standard-4"),
        ("n2-standard-64", "n2-standard-32"),
        ("H100", "a3-highgpu-1g"),
        ("8xH100", "a3-highgpu-8g"),
        ("NVIDIA_H100_80GB", "a3-highgpu-1g"),
        ("nvidia-tesla-a100", "a2-highgpu-1g"),
        ("A100 80GB x4", "a2-ultragpu-4g"),
        ("B200", "a4-highgpu-8g"),
        ("nvidia-tesla-t4", r"n1-standard-4\+1xt4"),
        ("4xV100", r"n1-standard-4\+4xv100"),
        ("n1-standard-16 T4", r"n1-standard-16\+1xt4"),
        ("n1-standard-32+1xv100", r"n1-standard-8\+1xv100"),
        ("n1-standard-64", "n1-standard-32"),
        ("l4:2", "g2-standard-24"),
        ("v5litepod-8", "ct5lp-hightpu-8t"),
        ("tpu-v6e-4", "ct6e-standard-4t"),
        ("ct6e-standard-16t", "ct6e-standard-8t"),
        ("tpu", "ct5lp-hightpu-1t"),
    ],
)
@both
def test_a_wrong_machine_type_is_refused_with_the_nearest(kind, typed, nearest):
    assert re.search(f"The nearest is {nearest}[ .]", refusal(kind, machine_type=typed))


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(max_size=200), st.sampled_from(["gke", "vertex"]))
def test_whatever_is_typed_the_advice_is_a_type_that_is_taken(typed, service):
    try:
        name = find(typed, service).name
    except ClusterError as error:
        name = re.findall(r"The nearest is ([\w+-]+)", str(error))[-1]
    assert service in find(name, service).services


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"spot": True, "flex_start": True}, "--spot and --flex-start are different"),
        ({"spot": True, "reservation": "ours"}, "--spot and --reservation are different"),
        ({"flex_start": True}, "--machine-type g2-standard-8"),
        ({"flex_start": True, "machine_type": "g2-standard-4", "time": "8d"}, "--time 7d"),
        ({"machine_type": "a3-highgpu-1g"}, "only with --spot or --flex-start. Use"),
        ({"machine_type": "a3-highgpu-4g", "reservation": "ours"}, "needs none: a3-highgpu-8g"),
        ({"machine_type": "a3-ultragpu-8g"}, "--spot or --flex-start or --reservation"),
        ({"machine_type": "ct6e-standard-4t", "workers": 2}, "--machine-type ct6e-standard-8t"),
        (
            {"machine_type": "ct6e-standard-8t", "workers": 4},
            "-n 8 --machine-type ct6e-standard-4t",
        ),
        ({"reservation": "Our GPUs"}, "gcloud compute reservations list"),
        ({"image": "my image; rm"}, "--image must be like"),
    ],
)
@both
def test_a_wrong_combination_is_refused_with_the_fix(kind, flags, advice):
    assert advice in refusal(kind, **flags)


@pytest.mark.parametrize(
    ("kind", "flags", "advice"),
    [
        ("gke", {"machine_type": "a2-highgpu-1g", "gpus": 4}, "--machine-type a2-highgpu-4g"),
        ("gke", {"machine_type": "n2-standard-8", "gpus": 2}, "--machine-type g2-standard-24"),
        ("gke", {"machine_type": "ct6e-standard-4t", "gpus": 4}, "Leave --gpus out."),
        ("gke", {"reservation": "ours"}, "needs the --machine-type"),
        ("kubernetes", {"memory": "16"}, "with a unit"),
        ("kubernetes", {"memory": "16m"}, "256M or more"),
        ("kubernetes", {"namespace": "../x"}, "--namespace must be lower-case"),
        ("vertex", {"machine_type": "ct5p-hightpu-4t"}, "not offered for vertex"),
        ("vertex", {"machine_type": "a3-megagpu-8g"}, "networkAttachments/NAME"),
        ("vertex", {"machine_type": "ct6e-standard-4t", "flex_start": True}, "not TPU v6e"),
        ("vertex", {"machine_type": "n1-standard-4+1xt4", "flex_start": True}, "GPUs, not T4"),
        ("vertex", {"region": "us-east5-b"}, "Its region is us-east5"),
        ("vertex", {"region": "example.test/"}, "like us-central1"),
        ("vertex", {"project": "My Project"}, "not its display name"),
        ("vertex", {"reservation": "ours"}, "--zone us-east5-a"),
        ("vertex", {"reservation": "ours", "zone": "us-west1-a"}, "--region us-west1"),
        ("vertex", {"zone": "us-east5-a"}, "only for --reservation"),
        ("vertex", {"network": ATTACHMENT, "region": "us-west1"}, "--region us-east5"),
        ("vertex", {"scheduler_port": 70000}, "to 65535"),
    ],
)
def test_a_wrong_flag_of_one_service_is_refused_with_the_fix(kind, flags, advice):
    assert advice in refusal(kind, **flags)


def test_flags_as_people_paste_them_mean_the_same():
    path = "projects/my-project/zones/us-east5-b/reservations/ours"
    clean = submitted("vertex", machine_type="a2-highgpu-1g", reservation="ours", zone="us-east5-b")
    assert clean == submitted(
        "vertex",
        machine_type=" A2_HighGPU\u20131g ",
        reservation=f"https://compute.test/compute/v1/{path}",
        network="https://compute.test/compute/v1/projects/my-project/global/networks/lab",
        image=f"https://{IMAGE}",
        region="US-East5",
    )
    assert clean["jobSpec"]["workerPoolSpecs"][0]["machineSpec"]["reservationAffinity"] == {
        "reservationAffinityType": "SPECIFIC_RESERVATION",
        "key": "compute.googleapis.com/reservation-name",
        "values": [path],
    }
    pod = submitted("gke", machine_type="a2-highgpu-1g", reservation=path)["spec"]["worker"]["spec"]
    assert pod["nodeSelector"]["cloud.google.com/reservation-project"] == "my-project"


def test_a_flex_start_job_stays_within_seven_days():
    job = submitted("vertex", machine_type="g2-standard-4", flex_start=True, time="7d")
    assert job["jobSpec"]["scheduling"] == {"strategy": "FLEX_START", "timeout": "604800s"}


def test_the_operators_idle_timeout_stays_off():
    assert "idleTimeout" not in submitted("kubernetes", idle="1m")["spec"]


def test_a_dry_run_contacts_nothing_loads_no_client_and_has_no_key():
    script = f"""
import sys, nbcluster, nbcluster.launch.starting, nbcluster.launch.node.orders
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen"), event
sys.addaudithook(refuse)
nbcluster.launch.node.orders.Keys.temporary = None
for kind, flags in {NEEDED!r}.items():
    print(nbcluster.start(kind, dry_run=True, **flags))
assert not {{"kr8s", "google.auth", "dask_kubernetes"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("(a TLS key made for this launch)") == 4


def test_the_manual_lists_every_machine_type():
    manual = (ROOT / "docs/reference/launchers.md").read_text()
    listed = {
        f"{before}{size}{after}"
        for before, sizes, after in re.findall(r"`([\w-]+)\{([\d,]+)\}([\w+]*)`", manual)
        for size in sizes.split(",")
    }
    assert (listed | set(re.findall(r"`([\w-]+)`", manual))) >= MACHINES.keys() >= listed


def pod(**status):
    container = {"name": "worker", "restartCount": 0, "state": {}} | status
    spec = {"containers": [{"name": "worker"}]}
    return {"metadata": {}, "spec": spec, "status": {"containerStatuses": [container]}}


def test_troubles_that_may_pass_are_reasons_and_the_rest_are_errors():
    slow = {"waiting": {"reason": "ErrImagePull", "message": "i/o timeout"}}
    assert pod_reason(pod(state=slow)) == "the worker is in ErrImagePull: i/o timeout"
    killed = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    assert pod_reason(pod(lastState=killed, restartCount=1)) == "the worker is starting"
    with pytest.raises(ClusterError, match="larger --memory"):
        pod_reason(pod(lastState=killed, restartCount=2))
    failure = {"type": "ReplicaFailure", "message": 'serviceaccount "typo" not found'}
    with pytest.raises(ClusterError, match="typo"):
        deployment_reason({"status": {"conditions": [failure]}})
