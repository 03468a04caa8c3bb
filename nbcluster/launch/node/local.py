"""A local cluster's node: `python -m nbcluster.launch.node.local FOLDER [SCHEDULER THREADS]`.

With only the folder it is the scheduler, which deletes that folder in the end. A node listens on
loopback only, and ends with its standard input or its parent.
"""

import asyncio
import os
import select
import shutil
import sys
import time

import dask.config

from nbcluster.client.connect.sidecar import announce
from nbcluster.launch.node.lifecycle import LOOPBACK, new_scheduler, new_worker, run, started
from nbcluster.protocol.orders import NOTICE_SECONDS

CLOSE_SECONDS = 3


def _await_release(parent: int) -> str:
    # A process forked from the kernel keeps the pipe open, so watch the parent as well.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass
    return "the notebook has released it, or has ended"


async def _serve(address: str = "", threads: str = "") -> None:
    node = (
        new_worker(address, host=LOOPBACK, nthreads=int(threads), memory_limit="auto")
        if address
        else new_scheduler(host=LOOPBACK, port=0, dashboard=None)
    )
    # A worker first lets its run save a checkpoint.
    async with started(node, CLOSE_SECONDS + (NOTICE_SECONDS if address else 0)):
        announce(node.address)
        await asyncio.Event().wait()


def main(folder: str, *arguments: str) -> None:
    dask.config.set({"temporary-directory": folder})
    parent = os.getppid()
    try:
        run(_serve(*arguments), watch=lambda: _await_release(parent))
    finally:
        if not arguments:
            # The kernel made it for this cluster, and may have been killed.
            time.sleep(CLOSE_SECONDS if os.getppid() != parent else 0)
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
