"""What a container of a cloud launch runs: `python -m nbcluster.launch.container ROLE ...`.

It is the container's first process, and a worker has no nanny, so the notice that a Spot machine
gives reaches the worker itself. The service does the restarting.
"""

import base64
import os
import re
import signal
import sys
from typing import TYPE_CHECKING, Any

import msgspec

from nbcluster.client.flags import flag, matching, text

if TYPE_CHECKING:
    from nbcluster.launch.node import Keys

KEYS_VARIABLE, HOST_VARIABLE = "NBCLUSTER_KEYS", "NBCLUSTER_HOST"
HIDDEN = "(a TLS key made for this launch)"
PORT, HEALTH_PORT = 8786, 8787
# Not 0, which would tell the service that the work is done and needs no restart.
TOLD_TO_STOP = 128 + signal.SIGTERM


def image_flag() -> Any:
    description = "a container image with this nbcluster and Python; see docker/Dockerfile"
    return flag(description, "IMAGE", _image, required=True)


def _image(name: str, value: Any) -> str:
    # A registry's web page shows the name as a link.
    bare = re.sub(r"^(https?|docker)://", "", text(name, value))
    return matching(r"[a-z0-9][\w./:@-]*", "like REGISTRY/PATH:TAG")(name, bare)


def command(role: str, *arguments: object) -> list[str]:
    return ["python", "-m", "nbcluster.launch.container", role, *map(str, arguments)]


def pack(keys: "Keys") -> str:
    return base64.b64encode(msgspec.json.encode(keys)).decode()


def main() -> None:
    # A first process ignores any signal that it has no handler for, and Dask takes seconds to load.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(TOLD_TO_STOP))
    import asyncio

    from nbcluster.launch.container_roles import serve

    sys.exit(asyncio.run(serve(*sys.argv[1:])))


if __name__ == "__main__":
    main()
