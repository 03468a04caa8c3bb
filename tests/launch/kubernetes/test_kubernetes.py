"""`%cluster start kubernetes` in a real kernel, against a real API server and Dask operator."""

import json
import signal
import socket

import pytest
import yaml

from tests.launch import bare
from tests.launch.cloud_support import (
    INFO,
    assert_it_trains,
    cloud_kernel,
    interrupt,
    outlive_the_kernel,
    refusal,
    start_until,
)
from tests.launch.kubernetes import kubernetes_bed
from tests.launch.kubernetes.kubelet import IMAGE, IMAGE_WITHOUT_NBCLUSTER
from tests.support import wait_until

pytestmark = pytest.mark.launchers

bed, space = kubernetes_bed.bed, kubernetes_bed.space
kernel, warm_kernel = kubernetes_bed.kernel, kubernetes_bed.warm_kernel

START = f"%cluster start kubernetes --image {IMAGE}"
NO_NODE = "Insufficient nvidia.com/gpu"


def names(objects):
    return sorted(each["metadata"]["name"] for each in objects)


def test_a_cell_trains_on_pods_that_come_and_go(bed, space, kernel):
    bed.add_node("two-cards", taints={"nvidia.com/gpu": "present"}, resources={"nvidia.com/gpu": 2})
    kernel.run(f"{START} -n 1 --gpus 1 --cores 2 --memory '1.5 GB' --namespace {space.name}")
    (first,) = space.pods("worker")
    limits = first["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": "2", "memory": "1536Mi", "nvidia.com/gpu": "1"}
    assert first["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"]
    assert space.list("services")[0]["spec"]["type"] == "ClusterIP"
    assert all(address.startswith("tls://") for address in kernel.value(f"[*{INFO}['workers']]"))

    # An interrupted growth gives back what it had asked for, and keeps the Pod that works.
    interrupt(kernel, start_until(kernel, "%cluster scale 3", NO_NODE))
    wait_until(lambda: names(space.pods("worker")) == names([first]))
    kernel.run("%cluster scale 2")
    assert_it_trains(kernel, workers=2)

    # An eviction's notice reaches the worker, which leaves in good order and is replaced.
    space.delete("pods", first["metadata"]["name"])
    wait_until(lambda: "After SIGTERM" in space.log(first))
    assert "After SIGTERM: exit code 143" in space.log(first)
    wait_until(lambda: kernel.value(f"len({INFO}['workers'])") == 2)

    kernel.run("%cluster scale 1")
    wait_until(lambda: len(space.pods("worker")) == 1)
    assert space.list("daskclusters")[0]["spec"]["worker"]["replicas"] == 1
    bed.api.delete("/api/v1/nodes/two-cards").raise_for_status()


def test_a_launch_outlasts_its_token_and_a_change_of_context(bed, space, kernel, tmp_path):
    """GKE's tokens last an hour, and come from a program that the config names."""

    def issue(account):
        bed.create(space.path("serviceaccounts"), {"metadata": {"name": account}})
        made = bed.create(f"{space.path('serviceaccounts')}/{account}/token", {"spec": {}})
        (tmp_path / "token").write_text(json.dumps({"status": made["status"]}))
        return {"Authorization": f"Bearer {made['status']['token']}"}

    old = issue("first-hour")
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "cat"}
    user = {"exec": plugin | {"args": [str(tmp_path / "token")]}}
    bed.kubeconfig(space.kubeconfig, user, space.name)
    kernel.run(f"{START} -n 1\nclient = nbcluster.current().client\nstream = client.scheduler_comm")

    issue("second-hour")
    space.delete("serviceaccounts", "first-hour")
    config = yaml.safe_load(space.kubeconfig.read_text())
    config["contexts"].append({"name": "other", "context": {"cluster": "gone", "user": "gone"}})
    space.kubeconfig.write_text(yaml.safe_dump(config | {"current-context": "other"}))
    wait_until(lambda: bed.api.get(space.path("pods"), headers=old).status_code == 401)

    # Calls at once need new connections, and these are larger than one message of the tunnel.
    kernel.run("""
        import os
        from concurrent.futures import ThreadPoolExecutor
        blobs = [os.urandom(3_000_000) for _ in range(4)]
        def echo(blob):
            return client.run_on_scheduler(bytes, blob)
        assert list(ThreadPoolExecutor(4).map(echo, blobs)) == blobs
    """)
    assert kernel.value("(client.scheduler_comm is stream, stream.closed())") == (True, False)


@pytest.mark.wide
def test_a_dead_kernels_cluster_stays_while_in_use_and_then_goes(space, tmp_path):
    outlive_the_kernel(cloud_kernel(tmp_path, KUBECONFIG=str(space.kubeconfig)), START)
    wait_until(lambda: not space.contents())


def test_the_deadline_needs_neither_kernel_nor_operator_and_spares_the_queue(bed, space, tmp_path):
    with cloud_kernel(tmp_path, KUBECONFIG=str(space.kubeconfig)) as doomed:
        doomed.run("from nbcluster.launch.kubernetes import launcher; launcher.SPARE_SECONDS = 12")
        # No worker ever joins, so the scheduler's own limit never starts to count.
        start_until(doomed, f"{START} --gpus 9 --time 2s", "Waiting for workers")
        wait_until(lambda: space.list("jobs")[0]["spec"]["activeDeadlineSeconds"] > 28)
        with bed.operator_off():
            doomed.process.send_signal(signal.SIGKILL)
            wait_until(lambda: not space.list("pods") and not space.list("deployments"), 60)
    wait_until(lambda: not space.contents())


def test_an_interrupted_start_shows_the_reason_and_leaves_nothing(bed, space, kernel):
    reply = start_until(kernel, f"{START} --gpus 9", NO_NODE)
    assert "preemption" not in reply.stdout
    for pod in space.pods("worker"):
        about = {key: pod["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {
            "metadata": {"name": about["name"]},
            "involvedObject": about,
            "source": {"component": "cluster-autoscaler"},
            "message": "pod triggered scale-up: [{gpus 0->2}]",
        }
        bed.create(space.path("events"), event)
    kernel.read(reply, until=lambda reply: "Autoscaler: pod triggered scale-up" in reply.stdout)
    interrupt(kernel, reply)
    assert space.contents() == []


def test_a_full_quota_is_the_reason_and_a_deleted_job_ends_the_wait(bed, space, kernel):
    quota = {"metadata": {"name": "small"}, "spec": {"hard": {"requests.memory": "2Gi"}}}
    bed.create(space.path("resourcequotas"), quota)
    reply = start_until(kernel, START, "exceeded quota: small")
    space.delete("jobs", names(space.list("jobs"))[0], propagationPolicy="Foreground")
    assert "has ended or was deleted" in kernel.read(reply).traceback + reply.stderr


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("images.test/mistyped:1", "not found\nCheck --image"),
        pytest.param(
            IMAGE_WITHOUT_NBCLUSTER,
            "failed at getting uv. It needs a package index",
            marks=pytest.mark.wide,
        ),
    ],
)
def test_a_wrong_image_fails_the_start_and_leaves_nothing(space, kernel, image, message):
    assert message in refusal(kernel, f"%cluster start kubernetes -n 1 --image {image}")
    assert space.contents() == []


@pytest.mark.wide
def test_pods_of_the_stock_image_build_their_environment(bed, space, kernel, tmp_path):
    (bed.folder / "index.json").write_text(json.dumps(bare.with_an_index(tmp_path)))
    kernel.run("%cluster start kubernetes -n 1")
    (pod,) = space.pods("worker")
    assert pod["spec"]["containers"][0]["image"].startswith("python:3.")
    bare.assert_it_runs_in_a_built_environment(kernel, tmp_path)


def test_a_silent_operator_fails_the_start(bed, space, tmp_path):
    with bed.operator_off(), cloud_kernel(tmp_path, KUBECONFIG=str(space.kubeconfig)) as kernel:
        kernel.run(
            "from nbcluster.launch.kubernetes import launcher; launcher.OPERATOR_SECONDS = 1"
        )
        assert f"watches the namespace {space.name}" in refusal(kernel, START)
        assert space.contents() == []


@pytest.mark.parametrize("lacking", ["pods/portforward", "jobs", "secrets", "daskclusters"])
def test_a_missing_permission_is_named(bed, space, kernel, lacking):
    path = f"{kubernetes_bed.RBAC}/namespaces/{space.name}/roles/nbcluster"
    role = bed.api.get(path).json()
    for rule in role["rules"]:
        rule["resources"] = [name.replace(lacking, "nothing") for name in rule["resources"]]
    bed.api.put(path, json=role).raise_for_status()
    message = refusal(kernel, START)
    assert lacking in message
    assert "ask for the Role" in message
    assert space.contents() == []


def test_login_trouble_names_the_cause_and_no_credential(bed, space, kernel):
    assert "No such context prod" in refusal(kernel, f"{START} --context prod")
    assert 'in the namespace "other"' in refusal(kernel, f"{START} --namespace other")
    bed.kubeconfig(space.kubeconfig, {"token": "expired"})
    assert "Log in again" in refusal(kernel, START)
    bed.kubeconfig(space.kubeconfig, {"exec": {"apiVersion": "v1", "command": "no-auth-plugin"}})
    assert "no-auth-plugin" in refusal(kernel, START)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        bed.kubeconfig(space.kubeconfig, port=closed.getsockname()[1])
        assert "did not answer" in refusal(kernel, START)
    space.kubeconfig.write_text("users: [token: hunter2: ]]")
    assert "hunter2" not in refusal(kernel, START)
    space.kubeconfig.unlink()
    assert "kubectl get pods" in refusal(kernel, START)


@pytest.mark.wide
def test_a_failed_disconnect_gives_the_command_to_finish(bed, space, kernel):
    reply = start_until(kernel, f"{START} --gpus 9", "(")
    bed.api.delete(
        f"{kubernetes_bed.RBAC}/namespaces/{space.name}/rolebindings/nbcluster"
    ).raise_for_status()
    (job,) = names(space.list("jobs"))
    command = f"kubectl delete job {job} --cascade=foreground --namespace {space.name}"
    assert command in kernel.read(reply).traceback + reply.stderr
    space.delete("jobs", job, propagationPolicy="Foreground")
    wait_until(lambda: not space.contents())
