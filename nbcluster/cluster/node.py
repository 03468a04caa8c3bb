"""One process of a local cluster: `python -m nbcluster.cluster.node FOLDER [SCHEDULER THREADS]`.

With only the folder it is the scheduler, which deletes that folder in the end. A node prints its
address when it is up, listens on loopback only, and ends with its standard input or its parent.
"""

import asyncio
import os
import select
import shutil
import sys

import dask.config
from distributed import Scheduler, Worker

from nbcluster.protocol.orders import NOTICE_SECONDS

LOOPBACK = "127.0.0.1"
CLOSE_SECONDS = 3


def _wait_for_release(parent: int) -> None:
    # A process forked from the kernel keeps the pipe open, so watch the parent as well.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 0.5)[0]:
        pass


async def _serve(folder: str, *arguments: str) -> None:
    dask.config.set({"temporary-directory": folder})
    parent = os.getppid()
    node: Scheduler | Worker
    if arguments:
        address, threads = arguments
        node = Worker(
            address, host=LOOPBACK, dashboard_address=f"{LOOPBACK}:0", nthreads=int(threads)
        )
    else:
        node = Scheduler(host=LOOPBACK, port=0, dashboard_address=f"{LOOPBACK}:0")
    try:
        await node
        os.write(sys.stdout.fileno(), f"{node.address}\n".encode())
        await asyncio.to_thread(_wait_for_release, parent)
        # A worker first lets its run save a checkpoint.
        await asyncio.wait_for(node.close(), CLOSE_SECONDS + (NOTICE_SECONDS if arguments else 0))
    finally:
        if not arguments:
            # The kernel made it for this cluster, and may have been killed.
            await asyncio.sleep(CLOSE_SECONDS if os.getppid() != parent else 0)
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
