"""Blobs that go from worker to worker, over real Dask comms."""

import asyncio
import contextlib
import math
import os
from collections import Counter

import dask.config
import pytest
from distributed import Scheduler, Security, Worker

from nbcluster.cluster.scheduler.sources import Sources
from nbcluster.cluster.worker.spreading import Spreader
from nbcluster.protocol import blobs as blobs_module
from nbcluster.protocol.blobs import BlobStore, Span, blob_of
from nbcluster.protocol.message import decode, encode
from nbcluster.protocol.spec import Blob
from tests.support import PATIENCE, in_ci

PIECE = 2**16
SIZE = 10 * PIECE + 5


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(blobs_module, "BATCH_BYTES", PIECE)


class Node:
    def __init__(self, worker, folder):
        self.worker, self.store = worker, BlobStore(folder)
        self.spreader = Spreader(worker, self.store)
        worker.handlers["nbcluster_serve"] = self.spreader.serve

    async def fetch(self, *blobs, patience=PATIENCE):
        await self.spreader.fetch(blobs, patience)
        assert [blob_of(self.store.open(blob)) for blob in blobs] == list(blobs)
        assert not any((self.store.folder / "partial").iterdir())


class Swarm:
    def __init__(self, scheduler, folder):
        self.store, self.sources = BlobStore(folder), Sources(scheduler.workers)
        self.blob = self.store.add(os.urandom(SIZE))
        self.nodes, self.sent = [], 0
        # The scheduler stops before it sends more than this, until it is let on.
        self.limit, self.held, self.let_on = math.inf, asyncio.Event(), asyncio.Event()
        scheduler.handlers |= {"nbcluster_route": self.route, "nbcluster_read": self.read}

    def route(self, worker, blobs):
        return encode(self.sources.route(worker, decode(blobs, list[Blob])))

    async def read(self, spans):
        data = self.store.read(decode(spans, list[Span]))
        if self.sent + len(data) > self.limit:
            self.limit = math.inf
            self.held.set()
            await self.let_on.wait()
        self.sent += len(data)
        return data

    async def begin_and_hold(self):
        """The first node, with three pieces of the blob."""
        self.limit = 3 * PIECE
        first = asyncio.create_task(self.nodes[0].fetch(self.blob))
        await self.held.wait()
        return first


@pytest.fixture
def play(tmp_path):
    async def within_a_swarm(scenario, workers, security):
        protocol = "tls" if security else "tcp"
        options = {"host": "127.0.0.1", "protocol": protocol, "security": security}
        options["dashboard_address"] = "127.0.0.1:0"
        async with contextlib.AsyncExitStack() as stack:
            scheduler = await stack.enter_async_context(Scheduler(port=0, **options))
            swarm = Swarm(scheduler, tmp_path / "scheduler")
            for index in range(workers):
                worker = Worker(scheduler.address, nthreads=1, memory_limit=0, **options)
                await stack.enter_async_context(worker)
                swarm.nodes.append(Node(worker, tmp_path / str(index)))
            await asyncio.wait_for(scenario(swarm, *swarm.nodes), PATIENCE)
            swarm.let_on.set()

    return lambda scenario, workers, security=None: asyncio.run(
        within_a_swarm(scenario, workers, security)
    )


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


def arrived(node):
    return sum(draft.stat().st_size for draft in (node.store.folder / "partial").iterdir())


@pytest.mark.parametrize("case", in_ci(["8", "16", "8 over TLS"], "8"))
def test_the_scheduler_sends_one_copy(play, case):
    async def scenario(swarm, *nodes):
        blobs = [swarm.blob, swarm.store.add(b""), *(swarm.store.add(os.urandom(9)) for _ in "ab")]
        # In either order, since a worker that waited for one behind it would wait for ever.
        await asyncio.gather(*(n.fetch(*blobs[:: (-1) ** at]) for at, n in enumerate(nodes)))
        assert swarm.sent == SIZE + 18

    play(scenario, int(case.split()[0]), Security.temporary() if "TLS" in case else None)


def test_pieces_are_passed_on_early_and_a_loss_costs_only_the_rest(play):
    async def scenario(swarm, first, *others):
        fetching = await swarm.begin_and_hold()
        rest = [asyncio.create_task(node.fetch(swarm.blob)) for node in others]
        await until(lambda: all(arrived(node) == 3 * PIECE for node in others))
        await first.worker.close()
        fetching.cancel()
        await asyncio.gather(*rest)
        assert swarm.sent == SIZE

    with dask.config.set({"nbcluster.connect-timeout": "1s"}):
        play(scenario, 4)


def test_a_peer_that_falls_silent_is_gone_round(play):
    async def scenario(swarm, first, second):
        fetching = await swarm.begin_and_hold()
        await second.fetch(swarm.blob, patience=2)
        assert not fetching.done()
        # It is only its own fetch that has stalled.
        assert not second.spreader._avoided_until
        swarm.let_on.set()
        await fetching

    play(scenario, 2)


def test_a_run_does_not_wait_for_the_large_blobs_of_another(play):
    async def scenario(swarm, first, second):
        shared = swarm.store.add(os.urandom(PIECE))
        swarm.limit = 3 * PIECE
        fetching = asyncio.create_task(first.fetch(swarm.blob, shared))
        await swarm.held.wait()
        await second.fetch(shared)
        assert swarm.sent == 3 * PIECE
        swarm.let_on.set()
        await fetching

    play(scenario, 2)


def test_a_fetch_that_begins_again_does_not_wait_for_those_that_waited_for_it(play):
    async def scenario(swarm, first, second):
        fetching = await swarm.begin_and_hold()
        waiting = asyncio.create_task(second.fetch(swarm.blob))
        await until(lambda: arrived(second) == 3 * PIECE)
        fetching.cancel()
        await asyncio.gather(first.fetch(swarm.blob), waiting)

    play(scenario, 2)


def test_a_peer_that_cannot_be_reached_is_tried_once(play, caplog):
    async def scenario(swarm, first, second):
        other = swarm.store.add(os.urandom(SIZE))
        await first.fetch(swarm.blob, other)
        first.worker.listener.stop()
        await second.fetch(swarm.blob)
        await second.fetch(other)
        assert swarm.sent == 4 * SIZE
        assert list(second.spreader._avoided_until) == [first.worker.address]

    with dask.config.set({"nbcluster.connect-timeout": "0.3s"}):
        play(scenario, 2)


@pytest.mark.parametrize("fault", ["dropped", "damaged", "cut short"])
def test_a_bad_copy_does_not_spread(play, fault):
    async def scenario(swarm, first, *others):
        await first.fetch(swarm.blob)
        path = first.store.path(swarm.blob)
        path.write_bytes(bytes(SIZE) if fault == "damaged" else path.read_bytes()[: SIZE // 2])
        if fault == "dropped":
            path.unlink()
        await asyncio.gather(*(node.fetch(swarm.blob) for node in others))

    play(scenario, 3)


def test_ranks_of_one_worker_fetch_a_blob_once(play):
    async def scenario(swarm, node):
        await asyncio.gather(*(node.spreader.fetch([swarm.blob], PATIENCE) for _ in range(3)))
        assert swarm.sent == SIZE
        assert blob_of(node.store.open(swarm.blob)) == swarm.blob

    play(scenario, 1)


def test_a_worker_serves_only_a_blob_that_is_named_by_its_hash(tmp_path):
    store = BlobStore(tmp_path / "blobs")
    blob, spreader = store.add(b"weights"), Spreader(None, store)
    (tmp_path / "secret").write_text("hunter2")

    def serve(*span):
        return asyncio.run(spreader.serve(encode([Span(*span)]), 1))

    assert serve(blob, 0, 7) == b"weights"
    for name in ("../secret", "*", blob.digest[:8], "0" * 32):
        assert serve(Blob(name, 7), 0, 7) == "absent"
    assert serve(blob, 0, -1) == serve(blob, -1, 1) == serve(blob, 0, 2**40) == "absent"


def test_1024_workers_form_a_shallow_tree_without_those_that_have_left():
    workers = {str(number) for number in range(1024)}
    sources, blob, depth, children = Sources(workers), blob_of(b"data"), {}, Counter()
    for worker in map(str, range(1024)):
        (route,) = sources.route(worker, [blob]).routes
        depth[worker] = depth[route.peers[0]] + 1 if route.peers else 0
        children.update(route.peers[:1])
    assert Counter(depth.values())[0] == 1
    assert (max(depth.values()), max(children.values())) == (10, 2)

    workers &= {"7", "9"}
    new = blob_of(b"new")
    routes = sources.route("9", [blob, new]).routes
    assert [(route.peers, route.blobs) for route in routes] == [(["7"], [0]), ([], [1])]
    sources.forget([blob.digest])
    assert sources.route("9", [blob]).routes[0].peers == []
