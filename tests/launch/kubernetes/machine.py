"""Process 1 of the namespaces that hold a whole Kubernetes cluster, so that all ends with it.

They have no route out. The only way in is a socket on the tests' loopback, which leads to the API
server. Run as `python -m tests.launch.kubernetes.machine FOLDER SOCKET`; ends with its input.
"""

import asyncio
import contextlib
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import aiohttp

from tests.launch.kubernetes.kubelet import BRIDGE, GATEWAY, Kubelet, copy, shell

PROGRAMS = Path(__file__).parents[3] / "build" / "kubernetes" / "bin"
ADMIN_TOKEN = "token-of-the-admin"
API_PORT = 6443
# With no controller of Nodes' life cycle, a Node needs no heartbeat.
CONTROLLERS = "deployment,replicaset,job,ttl-after-finished,garbagecollector,resourcequota"


def start(folder, program, *arguments):
    with (folder / f"{Path(program).name}.log").open("a") as log:
        return subprocess.Popen([program, *arguments], cwd=folder, stdout=log, stderr=log)


async def relay(reader, writer):
    async def pipe(source, sink):
        async def send(data):
            sink.write(data)
            await sink.drain()

        with contextlib.closing(sink):
            await copy(source, send)

    with contextlib.closing(writer), contextlib.suppress(OSError):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", API_PORT)
        await asyncio.gather(pipe(reader, inner_writer), pipe(inner_reader, writer))


async def await_resource(api_server, api, path):
    while True:
        assert api_server.poll() is None, "the API server ended"
        with contextlib.suppress(aiohttp.ClientError):
            async with api.get(path) as answer:
                if answer.ok:
                    return
        await asyncio.sleep(0.2)


async def operate(folder):
    """The Dask operator, which is off while the file `operator-off` exists."""
    switch, kopf = folder / "operator-off", Path(sys.executable).with_name("kopf")
    operator = None
    while True:
        if switch.exists():
            if operator:
                operator.kill()
                operator.wait()
                operator = None
            # Opened so as not to make it again if the test has just removed it.
            with contextlib.suppress(FileNotFoundError), switch.open("r+") as answer:
                answer.write("off")
        elif not operator:
            module = "dask_kubernetes.operator.controller"
            operator = start(folder, kopf, "run", "-m", module, "--all-namespaces", "--standalone")
        await asyncio.sleep(0.2)


async def serve(folder, door):
    (folder / "hosts").write_text("127.0.0.1 localhost\n")
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    await shell(
        f"mount --bind {folder}/hosts /etc/hosts && mount --bind {folder}/resolv.conf "
        "/etc/resolv.conf && mkdir -p /run/netns && mount -t tmpfs tmpfs /run/netns && "
        f"ip link set lo up && ip link add name {BRIDGE} address 02:00:00:00:00:01 up type bridge "
        f"&& ip address add {GATEWAY}/16 dev {BRIDGE}"
    )
    start(folder, PROGRAMS / "etcd", "--data-dir=/run/netns/etcd", "--logger=zap")
    api_server = start(
        folder,
        PROGRAMS / "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={GATEWAY}",
        "--service-cluster-ip-range=10.96.0.0/16",
        "--tls-cert-file=cert.pem",
        "--tls-private-key-file=key.pem",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=key.pem",
        "--service-account-signing-key-file=key.pem",
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        "--kubelet-preferred-address-types=InternalIP",
    )
    server = await asyncio.start_server(relay, sock=socket.socket(fileno=door))
    trust = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=folder / "cert.pem"))
    headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
    url = f"https://127.0.0.1:{API_PORT}"
    async with server, aiohttp.ClientSession(url, connector=trust, headers=headers) as api:
        # The tests install Dask's resources. The garbage collector is slow to see a later kind.
        await await_resource(api_server, api, "/apis/kubernetes.dask.org/v1/daskworkergroups")
        common = ("--kubeconfig=inside.yaml", "--leader-elect=false", "--secure-port=0")
        start(folder, PROGRAMS / "kube-scheduler", *common)
        start(folder, PROGRAMS / "kube-controller-manager", *common, f"--controllers={CONTROLLERS}")
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(folder / "cert.pem", folder / "key.pem")
        await asyncio.gather(Kubelet(api, folder).run(tls), operate(folder))


async def main(folder, door):
    serving = asyncio.create_task(serve(Path(folder), int(door)))
    asyncio.get_running_loop().add_reader(sys.stdin, serving.cancel)
    await serving


if __name__ == "__main__":
    with contextlib.suppress(asyncio.CancelledError):
        asyncio.run(main(*sys.argv[1:]))
