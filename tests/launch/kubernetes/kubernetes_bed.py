"""A real Kubernetes control plane and Dask operator, and the tests' ways to look into them."""

import contextlib
import ipaddress
import itertools
import os
import socket
import ssl
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from importlib.resources import files

import httpx
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.launch.cloud_support import cloud_kernel, local_leftovers
from tests.launch.kubernetes.kubelet import GATEWAY
from tests.launch.kubernetes.machine import ADMIN_TOKEN, API_PORT, PROGRAMS
from tests.support import ROOT, wait_until

USER_TOKEN = "token-of-ada"
KINDS = {
    "pods": "/api/v1",
    "services": "/api/v1",
    "secrets": "/api/v1",
    "deployments": "/apis/apps/v1",
    "replicasets": "/apis/apps/v1",
    "jobs": "/apis/batch/v1",
    "daskclusters": "/apis/kubernetes.dask.org/v1",
    "daskworkergroups": "/apis/kubernetes.dask.org/v1",
}
RBAC = "/apis/rbac.authorization.k8s.io/v1"
_numbers = itertools.count()


def documented_role():
    """The tests' user may do only what the manual says that a user needs."""
    blocks = (ROOT / "docs/guides/kubernetes.md").read_text().split("```")
    (role,) = (block for block in blocks if "kind: Role\n" in block)
    return yaml.safe_load(role.removeprefix("yaml"))


def write_certificate(folder):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=kubernetes")
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(hosts, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(certificate.public_bytes(pem))
    layout = serialization.PrivateFormat.TraditionalOpenSSL
    (folder / "key.pem").write_bytes(key.private_bytes(pem, layout, plain))


class Bed:
    def __init__(self, folder):
        assert (PROGRAMS / "kube-apiserver").exists(), "run .ci/install-kubernetes"
        self.folder = folder
        write_certificate(folder)
        (folder / "tokens.csv").write_text(
            f"{ADMIN_TOKEN},admin,1,system:masters\n{USER_TOKEN},ada,2,users\n"
        )
        inside = self.kubeconfig(folder / "inside.yaml", {"token": ADMIN_TOKEN}, port=API_PORT)
        with socket.create_server(("127.0.0.1", 0)) as door:
            self.port = door.getsockname()[1]
            self._machine = subprocess.Popen(
                [
                    *("unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
                    *(sys.executable, "-m", "tests.launch.kubernetes.machine"),
                    *(folder, str(door.fileno())),
                ],
                cwd=ROOT,
                env=os.environ | {"KUBECONFIG": str(inside), "TMPDIR": str(folder)},
                stdin=subprocess.PIPE,
                pass_fds=[door.fileno()],
                start_new_session=True,
            )
        self.api = httpx.Client(
            base_url=f"https://127.0.0.1:{self.port}",
            headers={"Authorization": f"Bearer {ADMIN_TOKEN}"},
            verify=ssl.create_default_context(cafile=folder / "cert.pem"),
            timeout=60,
            trust_env=False,
        )

    def __enter__(self):
        try:
            wait_until(self._is_up)
            chart = files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator"
            for each in sorted((chart / "crds").iterdir(), key=str):
                definition = yaml.load(each.read_text(), yaml.CSafeLoader)
                self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
            self.add_node("plain")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.api.close()
        self._machine.kill()
        self._machine.communicate()

    def _is_up(self):
        assert self._machine.poll() is None, f"the cluster ended; see the logs in {self.folder}"
        with contextlib.suppress(httpx.TransportError):
            return self.api.get("/readyz").is_success

    def kubeconfig(self, path, user=None, namespace="default", port=None):
        server = {
            "server": f"https://127.0.0.1:{port or self.port}",
            "certificate-authority": str(self.folder / "cert.pem"),
        }
        context = {"cluster": "bed", "user": "user", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "bed", "cluster": server}],
            "users": [{"name": "user", "user": user or {"token": USER_TOKEN}}],
            "contexts": [{"name": "bed", "context": context}],
            "current-context": "bed",
        }
        path.write_text(yaml.safe_dump(config))
        return path

    def create(self, path, body):
        answer = self.api.post(path, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    def add_node(self, name, labels=None, taints=None, resources=None):
        room = {"cpu": "64", "memory": "256Gi", "pods": "100"} | (resources or {})
        fences = [
            {"key": key, "value": value, "effect": "NoSchedule"}
            for key, value in (taints or {}).items()
        ]
        status = {
            "capacity": room,
            "allocatable": room,
            "addresses": [{"type": "InternalIP", "address": GATEWAY}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        }
        metadata = {"name": name, "labels": labels or {}}
        node = {"metadata": metadata, "spec": {"taints": fences}, "status": status}
        self.create("/api/v1/nodes", node)

    def new_namespace(self):
        return Namespace(self, f"team-{next(_numbers)}")

    @contextlib.contextmanager
    def operator_off(self):
        switch = self.folder / "operator-off"
        switch.touch()
        try:
            wait_until(switch.read_text)
            yield
        finally:
            switch.unlink()


class Namespace:
    def __init__(self, bed, name):
        self.bed, self.name = bed, name
        # Namespaces that enforce this standard are common, and so our Pods must meet it.
        standard = {"pod-security.kubernetes.io/enforce": "baseline"}
        bed.create("/api/v1/namespaces", {"metadata": {"name": name, "labels": standard}})
        role = bed.create(f"{RBAC}/namespaces/{name}/roles", documented_role())["metadata"]["name"]
        binding = {
            "metadata": {"name": role},
            "roleRef": {"kind": "Role", "name": role},
            "subjects": [
                {"kind": "Group", "name": group}
                for group in ("users", f"system:serviceaccounts:{name}")
            ],
        }
        bed.create(f"{RBAC}/namespaces/{name}/rolebindings", binding)
        self.kubeconfig = bed.kubeconfig(bed.folder / f"{name}.yaml", namespace=name)

    def path(self, kind):
        return f"{KINDS.get(kind, '/api/v1')}/namespaces/{self.name}/{kind}"

    def list(self, kind, **query):
        return self.bed.api.get(self.path(kind), params=query).raise_for_status().json()["items"]

    def pods(self, component):
        return self.list("pods", labelSelector=f"dask.org/component={component}")

    def delete(self, kind, name, **query):
        self.bed.api.delete(f"{self.path(kind)}/{name}", params=query).raise_for_status()

    def contents(self):
        return [f"{kind}/{each['metadata']['name']}" for kind in KINDS for each in self.list(kind)]

    def log(self, pod):
        return (self.bed.folder / f"{pod['metadata']['name']}.log").read_text()


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with Bed(tmp_path_factory.mktemp("kubernetes")) as started:
        yield started


@pytest.fixture
def space(bed):
    return bed.new_namespace()


@pytest.fixture(scope="module")
def warm_kernel(tmp_path_factory):
    with cloud_kernel(tmp_path_factory.mktemp("notebook")) as started:
        yield started


@pytest.fixture
def kernel(warm_kernel, space):
    """Whatever a test does, `disconnect` must have left nothing by the time that it returns."""
    warm_kernel.run(f"%env KUBECONFIG={space.kubeconfig}")
    yield warm_kernel
    warm_kernel.manager.interrupt_kernel()
    warm_kernel.run("%cluster disconnect")
    assert space.contents() == local_leftovers(warm_kernel) == []
