"""A stand-in for every Node's kubelet, and for the cluster's DNS.

A Pod's command runs as process 1 of its own process and network namespaces. An image is a name
in `IMAGES`; any other fails to pull. Volumes and resource limits are not made.
"""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from nbcluster.launch.bare.commands import STOCK_IMAGE
from tests.launch import bare

BRIDGE, GATEWAY = "pods", "10.244.0.1"
IMAGE, IMAGE_WITHOUT_NBCLUSTER = "images.test/nbcluster:1", "images.test/python:3"
IMAGES = {
    IMAGE: {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "PYTHONPATH": str(Path(__file__).parents[3]),
    },
    IMAGE_WITHOUT_NBCLUSTER: {"PATH": str(bare.BASE_PYTHON.parent), **bare.NO_INDEX},
    STOCK_IMAGE: {"PATH": f"{bare.BASE_PYTHON.parent}:{os.defpath}"},
}
# The notice that a Spot machine gives. It stands for any longer grace, too.
LONGEST_GRACE = 15
RESTART_SECONDS = 5
_numbers = itertools.count()


async def shell(command):
    process = await asyncio.create_subprocess_shell(command)
    assert await process.wait() == 0, command


async def copy(reader, send):
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            await send(data)


class Pod:
    def __init__(self, kubelet, manifest):
        self.kubelet, self.manifest = kubelet, manifest
        self.name, self.namespace = (manifest["metadata"][key] for key in ("name", "namespace"))
        self.path = f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"
        (self.container,) = manifest["spec"]["containers"]
        self.log = kubelet.folder / f"{self.name}.log"
        self.number = next(_numbers)
        self.ip = f"10.244.{1 + self.number // 250}.{1 + self.number % 250}"
        self.process, self.is_ready, self.restarts, self.last = None, False, 0, {}
        self.living, self.ending = asyncio.create_task(self._live()), None

    async def _live(self):
        image = self.container["image"]
        if image not in IMAGES:
            message = f'Failed to pull image "{image}": not found'
            return await self._report("Pending", waiting("ImagePullBackOff", message))
        environment = IMAGES[image] | await self._environment()
        if image == STOCK_IMAGE:
            environment |= json.loads((self.kubelet.folder / "index.json").read_text())
        while True:
            await self._spawn(environment)
            await self._report("Running", {"running": {}})
            await self._probe()
            code = await self.process.wait()
            self.is_ready = False
            ended = {"terminated": {"exitCode": code, "reason": "Error" if code else "Completed"}}
            if code and self.container["terminationMessagePolicy"] == "FallbackToLogsOnError":
                ended["terminated"]["message"] = self.log.read_text()[-2048:]
            if self.manifest["spec"]["restartPolicy"] == "Never":
                return await self._report("Failed" if code else "Succeeded", ended)
            self.restarts, self.last = self.restarts + 1, ended
            await self._report("Running", waiting("CrashLoopBackOff", "back-off restarting"))
            await asyncio.sleep(RESTART_SECONDS)

    async def _environment(self):
        found = {"HOME": str(self.kubelet.folder), "TMPDIR": str(self.kubelet.folder)}
        for source in self.container.get("envFrom", []):
            path = f"/api/v1/namespaces/{self.namespace}/secrets/{source['secretRef']['name']}"
            secret = await self.kubelet.call("GET", path)
            found |= {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}
        for each in self.container.get("env", []):
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            found[each["name"]] = {"status.podIP": self.ip}[field] if field else each["value"]
        return found

    async def _spawn(self, environment):
        link = f"pod{self.number}x{self.restarts}"
        await shell(
            f"ip netns add {link} && ip link add name {link} master {BRIDGE} up type veth "
            f"peer name eth0 netns {link} && ip -n {link} address add {self.ip}/16 dev eth0 && "
            f"ip -n {link} link set lo up && ip -n {link} link set eth0 up && "
            f"ip -n {link} route add default via {GATEWAY} && ip neighbour flush all"
        )
        with self.log.open("a") as log:
            self.process = await asyncio.create_subprocess_exec(
                *("nsenter", f"--net=/run/netns/{link}"),
                *("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "env", "-i"),
                *(f"{name}={value}" for name, value in environment.items()),
                *self.container["command"],
                stdin=asyncio.subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.kubelet.folder,
            )
        while self.process.returncode is None and not self._first_process():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        await shell(f"ip netns delete {link}")

    def _first_process(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return next(iter(psutil.Process(self.process.pid).children()), None)

    async def _probe(self):
        probe = self.container.get("readinessProbe")
        ports = {each["name"]: each["containerPort"] for each in self.container.get("ports", [])}
        while self.process.returncode is None:
            try:
                if probe:
                    port = ports[probe["tcpSocket"]["port"]]
                    _, writer = await asyncio.open_connection(self.ip, port)
                    writer.close()
            except OSError:
                await asyncio.sleep(0.2)
            else:
                self.is_ready = True
                await self._report("Running", {"running": {}})
                return

    async def _report(self, phase, state):
        container = {key: self.container[key] for key in ("name", "image")} | {
            "imageID": "",
            "ready": self.is_ready,
            "restartCount": self.restarts,
            "state": state,
            "lastState": self.last,
        }
        conditions = [{"type": "PodScheduled", "status": "True"}] + [
            {"type": name, "status": str(self.is_ready)} for name in ("Ready", "ContainersReady")
        ]
        status = {"phase": phase, "conditions": conditions, "containerStatuses": [container]}
        await self.kubelet.call("PATCH", f"{self.path}/status", {"status": status})

    async def end(self, grace):
        self.living.cancel()
        self.is_ready = False
        for number, patience in ((signal.SIGTERM, min(grace, LONGEST_GRACE)), (signal.SIGKILL, 9)):
            if self.process and self.process.returncode is None:
                with contextlib.suppress(psutil.NoSuchProcess, TimeoutError):
                    if first := self._first_process():
                        first.send_signal(number)
                    await asyncio.wait_for(self.process.wait(), patience)
                with self.log.open("a") as log:
                    print(f"After {number.name}: exit code {self.process.returncode}", file=log)
        code = self.process.returncode if self.process else 137
        await self._report("Failed" if code else "Succeeded", {"terminated": {"exitCode": code}})
        await self.kubelet.call("DELETE", self.path, {"gracePeriodSeconds": 0})


def waiting(reason, message):
    return {"waiting": {"reason": reason, "message": message}}


class Kubelet:
    def __init__(self, api: aiohttp.ClientSession, folder):
        self.api, self.folder, self.pods, self.names = api, folder, {}, None

    async def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self.api.request(method, path, json=body, headers={"Content-Type": kind}) as got:
            return await got.json()

    async def run(self, tls):
        application = web.Application()
        application.router.add_get("/portForward/{namespace}/{pod}", self._forward)
        runner = web.AppRunner(application)
        await runner.setup()
        await web.TCPSite(runner, GATEWAY, 10250, ssl_context=tls).start()
        while True:
            for manifest in (await self.call("GET", "/api/v1/pods"))["items"]:
                self._follow(manifest)
            self._resolve((await self.call("GET", "/api/v1/services"))["items"])
            await asyncio.sleep(0.25)

    def _follow(self, manifest):
        metadata = manifest["metadata"]
        if not manifest["spec"].get("nodeName"):
            return
        if metadata["name"] not in self.pods:
            self.pods[metadata["name"]] = Pod(self, manifest)
        pod = self.pods[metadata["name"]]
        if "deletionTimestamp" in metadata and not pod.ending:
            pod.ending = asyncio.create_task(pod.end(metadata["deletionGracePeriodSeconds"]))

    def _resolve(self, services):
        names = "127.0.0.1 localhost\n"
        for service, pod in itertools.product(services, self.pods.values()):
            selector = service["spec"].get("selector")
            labels = pod.manifest["metadata"].get("labels", {})
            if pod.is_ready and selector and selector.items() <= labels.items():
                name = service["metadata"]["name"]
                names += f"{pod.ip} {name}.{pod.namespace} {name}\n"
        if names != self.names:
            (self.folder / "hosts").write_text(names)
            self.names = names

    async def _forward(self, request):
        """Each message starts with its channel, data or errors, and each channel with its port."""
        port, socket = int(request.query["port"]), web.WebSocketResponse(max_msg_size=0)
        await socket.prepare(request)
        for channel in (b"\0", b"\1"):
            await socket.send_bytes(channel + port.to_bytes(2, "little"))
        try:
            reader, writer = await asyncio.open_connection(
                self.pods[request.match_info["pod"]].ip, port
            )
        except OSError as error:
            await socket.send_bytes(b"\1" + str(error).encode())
            return socket

        async def answer():
            await copy(reader, lambda data: socket.send_bytes(b"\0" + data))
            await socket.close()

        answering = asyncio.create_task(answer())
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            async for message in socket:
                writer.write(message.data[1:])
                await writer.drain()
        await answering
        return socket
