"""`%cluster start gke`, with Kubernetes' real scheduler and Nodes labelled as GKE's are."""

import pytest

from tests.launch.cloud_support import assert_it_trains, interrupt, refusal, start_until
from tests.launch.kubernetes import kubernetes_bed
from tests.launch.kubernetes.kubelet import IMAGE
from tests.support import wait_until

pytestmark = pytest.mark.launchers

bed, space = kubernetes_bed.bed, kubernetes_bed.space
kernel, warm_kernel = kubernetes_bed.kernel, kubernetes_bed.warm_kernel

START = f"%cluster start gke --image {IMAGE}"
GPU, TPU = "nvidia.com/gpu", "google.com/tpu"
L4, H100 = {"gke-accelerator": "nvidia-l4"}, {"gke-accelerator": "nvidia-h100-80gb"}
V6E = {"gke-tpu-accelerator": "tpu-v6e-slice", "gke-tpu-topology": "2x2"}
V5P = {"gke-tpu-accelerator": "tpu-v5p-slice", "gke-tpu-topology": "2x2x2"}
SPOT = {"gke-spot": "true"}
RESERVED = {"reservation-name": "ours", "reservation-affinity": "specific"}
# A Node's machine type, Google's labels and taints on it, and its accelerators.
NODES = {
    "l4": ("g2-standard-8", L4, {}, {GPU: 1}),
    "l4-spot-a": ("g2-standard-8", L4 | SPOT, SPOT, {GPU: 1}),
    "l4-spot-b": ("g2-standard-8", L4 | SPOT, SPOT, {GPU: 1}),
    "l4-spot-larger": ("g2-standard-24", L4 | SPOT, SPOT, {GPU: 2}),
    "h100-flex": ("a3-highgpu-8g", H100 | {"gke-flex-start": "true"}, {"gke-queued": ""}, {GPU: 8}),
    "h100-ours": ("a3-highgpu-8g", H100 | RESERVED, {"reservation-name": "ours"}, {GPU: 8}),
    "h100-theirs": ("a3-highgpu-8g", H100 | RESERVED | {"reservation-name": "x"}, {}, {GPU: 8}),
    "tpu": ("ct6e-standard-4t", V6E, {}, {TPU: 4}),
    **{
        f"slice-{pool}-{host}": ("ct5p-hightpu-4t", V5P | {"gke-nodepool": pool}, {}, {TPU: 4})
        for pool in "abcd"
        for host in (0, 1)
    },
}


@pytest.fixture(scope="module", autouse=True)
def nodes(bed):
    def googles(names):
        return {f"cloud.google.com/{name}": value for name, value in names.items()}

    for name, (machine, labels, taints, chips) in NODES.items():
        labels = googles(labels) | {"node.kubernetes.io/instance-type": machine}
        bed.add_node(name, labels, googles(taints) | dict.fromkeys(chips, "present"), chips)


def places(space, component):
    return sorted(pod["spec"].get("nodeName", "") for pod in space.pods(component))


@pytest.mark.parametrize(
    ("flags", "node"),
    [
        ("--machine-type a3-highgpu-8g --flex-start", "h100-flex"),
        pytest.param(
            "--machine-type a3-highgpu-8g --reservation ours", "h100-ours", marks=pytest.mark.wide
        ),
    ],
)
def test_a_worker_takes_the_one_machine_that_fits_and_the_next_waits(space, kernel, flags, node):
    reply = start_until(kernel, f"{START} -n 2 {flags}", "Unschedulable")
    wait_until(lambda: places(space, "worker") == ["", node])
    interrupt(kernel, reply)


def test_a_tpu_launch_is_one_whole_slice_of_several_alike(space, kernel):
    kernel.run(f"{START} -n 2 --machine-type ct5p-hightpu-4t")
    first, second = places(space, "worker")
    assert (first[:-1], first[-1], second[-1]) == (second[:-1], "0", "1")
    assert space.pods("worker")[0]["spec"]["containers"][0]["resources"]["limits"] == {TPU: "4"}
    assert "cannot be resized" in refusal(kernel, "%cluster scale 1")
    assert places(space, "worker") == [first, second]


@pytest.mark.wide
def test_a_cell_trains_on_spot_machines_and_the_scheduler_is_not_on_one(space, kernel):
    kernel.run(f"{START} --machine-type g2-standard-8 --spot")
    assert places(space, "worker") == ["l4-spot-a", "l4-spot-b"]
    assert places(space, "scheduler") == ["plain"]
    assert_it_trains(kernel, workers=2)
