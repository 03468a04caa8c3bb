"""`python -c SOURCE SCHEDULER`: print nbcluster's own files, in an environment that has only Dask.

For a service that takes too little with a job to carry them.
"""

import asyncio
import base64
import json
import os
import sys

from distributed import Security
from distributed.core import rpc

CONNECT_SECONDS, ANSWER_SECONDS = 120, 300


async def fetch(scheduler: str) -> bytes:
    keys = json.loads(base64.b64decode(os.environ["NBCLUSTER_KEYS"]))
    own = {"tls_worker_cert": keys["certificate"], "tls_worker_key": keys["key"]}
    security = Security(require_encryption=True, tls_ca_file=keys["certificate"], **own)
    trust = security.get_connection_args("worker")
    async with rpc(scheduler, connection_args=trust, timeout=CONNECT_SECONDS) as remote:
        return bytes(await asyncio.wait_for(remote.nbcluster_source(), ANSWER_SECONDS))


if __name__ == "__main__":
    sys.stdout.buffer.write(asyncio.run(fetch(sys.argv[1])))
