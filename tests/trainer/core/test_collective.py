"""The sum over ranks, with a thread for each rank and real sockets and shared memory."""

import functools
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from nbcluster.cluster.worker.ports import reserved_address
from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.core import peers
from nbcluster.trainer.core.collective import all_reduce, shared_memory
from nbcluster.trainer.core.collective.connecting import connect
from nbcluster.trainer.core.collective.link import RankLostError

HERE, THERE = "127.0.0.1", "127.0.0.2"


def on_each(function, *columns):
    with ThreadPoolExecutor(len(columns[0])) as pool:
        return list(pool.map(function, *columns))


@pytest.fixture
def orders():
    def make(hosts, seconds=30):
        addresses = [stack.enter_context(reserved_address(host)) for host in hosts]
        spec = SimpleNamespace(strategy="auto", limits=SimpleNamespace(start_seconds=seconds))
        return [SimpleNamespace(spec=spec, peers=addresses, rank=r) for r in range(len(hosts))]

    with ExitStack() as stack:
        yield make


@pytest.mark.parametrize(
    "hosts", [[HERE] * 2, [HERE, THERE], [HERE] * 3, [HERE, THERE, HERE, THERE, HERE]], ids=str
)
def test_all_ranks_get_the_sum_in_rank_order_to_the_bit(orders, hosts):
    gang, rng = on_each(connect, orders(hosts)), np.random.default_rng(0)
    for own in gang:
        near = {rank for rank, host in enumerate(hosts) if host == hosts[own.rank]} - {own.rank}
        assert {rank for rank, link in own._links.items() if link.shares} == near
    # None, few and many owners of slices, and more than one piece.
    shapes = [(), (0,), (3, 5), (20_001,), (100_003,), (all_reduce.PIECE_BYTES // 4 + 7,), (1,)]
    kinds = [(shape, "float32") for shape in shapes] + [((9001,), t) for t in ("f2", "f8", "i8")]
    arrays = [[(100 * rng.normal(size=shape)).astype(t) for shape, t in kinds] for _ in hosts]
    found = on_each(lambda own, mine: [own.sum(array) for array in mine], gang, arrays)
    for index, terms in enumerate(zip(*arrays, strict=True)):
        for sums in found:
            np.testing.assert_array_equal(sums[index], functools.reduce(np.add, terms), strict=True)


def test_ranks_that_cannot_read_each_others_memory_use_the_connection(orders, monkeypatch):
    assert shared_memory.open_offered(shared_memory.create(8)[1][:-1] + b"?") is None
    monkeypatch.delattr("os.memfd_create")
    gang = on_each(connect, orders([HERE] * 2))
    assert on_each(lambda own: own.sum([1.5, own.rank]).tolist(), gang) == [[3, 1]] * 2


def test_no_port_stays_open(orders):
    on_each(connect, given := orders([HERE, THERE]))
    for address in peers.addresses(given[0]):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_a_lost_rank_ends_the_wait_of_all_others(orders):
    *gang, lost = on_each(connect, orders([HERE] * 4))
    for link in lost._links.values():
        link.connection.close()

    def fails(own):
        for _ in range(2):
            with pytest.raises(RankLostError):
                own.sum([1.0])

    on_each(fails, gang)


@pytest.mark.parametrize(("present", "absent"), [(0, 1), (1, 0)])
def test_a_rank_that_never_comes_is_named(orders, present, absent):
    with pytest.raises(ClusterError, match=f"Rank {absent} at .* could not be reached"):
        connect(orders([HERE] * 2, seconds=0.1)[present])


def test_a_forked_child_cannot_write_to_its_parents_links(orders):
    own, _ = on_each(connect, orders([HERE] * 2))
    own.let_go()
    with pytest.raises(ClusterError, match="A process that the cell has started"):
        own.sum(np.ones(9))
    assert not own._shared.any()
