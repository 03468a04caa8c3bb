"""The scheduler's blobs."""

import asyncio
from contextlib import closing
from unittest.mock import Mock

from nbcluster.cluster.scheduler.blob_store import SchedulerBlobs
from nbcluster.protocol.blobs import blob_of
from nbcluster.protocol.message import encode


def test_a_gang_that_has_ended_takes_no_blob_from_the_next():
    blobs = encode([blob_of(b"weights")])

    async def scenario(store):
        is_current = Mock(return_value=True)
        async with store._deleting:
            late = asyncio.create_task(store.undertake("run", 1, blobs, is_current))
            await asyncio.sleep(0)
            is_current.return_value = False
        return await late, await store.undertake("run", 1, blobs, lambda: True)

    with closing(SchedulerBlobs(list, ())) as store:
        assert asyncio.run(scenario(store)) == (encode([]), blobs)
