"""A port on loopback that leads to the scheduler's Pod, as `kubectl port-forward` opens.

It runs as a `Sidecar`. If the kernel dies, it stays for as long as that Pod does.
"""

import asyncio
import contextlib
import json
import logging
import shutil
import sys
import time

import httpx_ws

from nbcluster.client.connect.sidecar import announce
from nbcluster.launch.kubernetes.api import Namespace, hang_up, new_client
from nbcluster.launch.node.container import PORT
from nbcluster.protocol.errors import ClusterError

_DATA_CHANNEL = b"\0"
_MESSAGE_BYTES = 2**19
_POLL_SECONDS = 5

logger = logging.getLogger(__name__)


class Tunnel:
    def __init__(self, namespace: Namespace, pod: str) -> None:
        self._namespace, self._pod = namespace, pod
        self._server = namespace.run(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.address = f"tls://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await self._forward(reader, writer)
        except* (EOFError, httpx_ws.WebSocketDisconnect):
            pass
        except* Exception:
            # Dask sees only a closed connection, so the cause goes in the log.
            logger.exception("A connection failed")
        finally:
            writer.close()

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """kr8s's own forwarding drops every connection when it renews a token, as it must each
        hour on GKE. So each connection has a client of its own, and the first call renews."""
        shared, path = self._namespace, f"pods/{self._pod}"
        await shared.request("GET", "v1", namespace=shared.name, url=path)
        api = new_client(shared.context)
        api.auth = shared.api.auth
        opening = api.open_websocket(
            namespace=shared.name,
            url=f"{path}/portforward",
            params={"ports": str(PORT)},
            max_message_size_bytes=_MESSAGE_BYTES,
            # Pings keep proxies from closing a quiet connection. A pong may wait behind data.
            keepalive_ping_timeout_seconds=None,
        )
        try:
            async with opening as socket, asyncio.TaskGroup() as both:
                both.create_task(_send(reader, socket))
                both.create_task(_receive(socket, writer))
        finally:
            await hang_up(api)


async def _send(reader: asyncio.StreamReader, socket: httpx_ws.AsyncWebSocketSession) -> None:
    while data := await reader.read(_MESSAGE_BYTES // 2):
        await socket.send_bytes(_DATA_CHANNEL + data)
    raise EOFError


async def _receive(socket: httpx_ws.AsyncWebSocketSession, writer: asyncio.StreamWriter) -> None:
    # The data and the error channel each open with the port's number.
    for _ in range(2):
        await socket.receive_bytes()
    while (message := await socket.receive_bytes()).startswith(_DATA_CHANNEL):
        writer.write(message[1:])
        await writer.drain()
    raise ConnectionError(message[1:].decode(errors="replace"))


def main() -> None:
    context, name, pod, folder, most_seconds = json.loads(sys.stdin.readline())
    namespace = Namespace(context, name)
    tunnel = Tunnel(namespace, pod)
    announce(tunnel.address)
    if sys.stdin.readline():
        return
    # This machine may never reach the cluster again.
    deadline = time.monotonic() + most_seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(ClusterError):
            if not namespace.find("Pod", fieldSelector=f"metadata.name={pod}"):
                break
        time.sleep(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
