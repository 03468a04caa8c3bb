"""A model of 64 to 1,024 ranks, fitted to what `benchmarks.many_workers` measures on a few."""

import itertools
import math
import multiprocessing
import socket
import time

import numpy as np
from distributed.scheduler import heartbeat_interval

from nbcluster.protocol.blobs import BATCH_BYTES
from nbcluster.trainer.core.collective import all_reduce
from nbcluster.trainer.core.collective.link import Link

RANKS = (16, 64, 256, 1024)
# What the model assumes.
LINK_BYTES, LATENCY, DATA, GRADIENTS, COMPUTE = 10e9 / 8, 100e-6, 10e9, 100e6, 0.5
SUMMED = {4 * 2**4: 200, 2**20: 30, 2**23: 6}


def spread_bytes(workers, size):
    """Through the slowest way down the tree, where a worker's two children share its link."""
    if workers < 3:
        return size + (workers - 1) * BATCH_BYTES
    return 2 * size + (2 * int(math.log2(workers)) - 1) * BATCH_BYTES


def exchange_work(ranks, size):
    """Of a rank that owns a slice: the messages that it sends, their bytes, and the rounds."""
    work = np.zeros(3)
    for at in range(0, int(size), all_reduce.PIECE_BYTES):
        piece = min(all_reduce.PIECE_BYTES, size - at)
        owners = min(max(piece // all_reduce._SLICE_BYTES, 1), ranks)
        work += (messages := ranks + owners - 2), messages * piece / owners, 2
    return work


def exchange_seconds(ranks):
    """By size: the CPU time of rank 0 for one sum over TCP, which waiting does not count in."""
    ends = {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for one, other in itertools.combinations(range(ranks), 2):
            ends[one, other] = socket.create_connection(listener.getsockname())
            ends[other, one] = listener.accept()[0]
    for end in ends.values():
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(rank):
        links = {b: Link(end, None, False) for (a, b), end in ends.items() if a == rank}
        gang, seconds = all_reduce.AllReduce(rank, links), {}
        for size, times in SUMMED.items():
            gang.sum(values := np.ones(size // 4, "float32"))
            began = time.thread_time()
            for _ in range(times):
                assert gang.sum(values)[0] == ranks
            seconds[size] = (time.thread_time() - began) / times
        return seconds

    fork = multiprocessing.get_context("fork")
    others = [fork.Process(target=run, args=[rank]) for rank in range(1, ranks)]
    for process in others:
        process.start()
    seconds = run(0)
    for process in others:
        process.join()
    for end in ends.values():
        end.close()
    return seconds


def fit(name, terms, measured):
    """Least squares of the relative error."""
    terms, measured = np.array(terms, float), np.array(measured)
    weights = np.linalg.lstsq(terms / measured[:, None], np.ones(len(measured)))[0]
    worst = abs(terms @ weights / measured - 1).max()
    print(f"{name}: {', '.join(f'{w:.3g}' for w in weights)}; off by at most {worst:.0%}")
    return weights


def report(data, steps, payload, link_bytes):
    """`data` and `steps` have those parts' figures, by the number of workers."""
    (slowness,) = fit(
        "Spreading, over the link's time",
        [[spread_bytes(workers, payload) / link_bytes] for workers in data],
        [each["seconds"] for each in data.values()],
    )
    rest, heartbeat = fit(
        "The scheduler's ms a second, and for a heartbeat",
        [[1, each["heartbeats"]] for each in steps.values()],
        [each["busy_ms"] for each in steps.values()],
    )
    sums = {(n, size): s for n in (4, 8, 16) for size, s in exchange_seconds(n).items()}
    costs = fit(
        "A sum's seconds for a message, and for a byte",
        [exchange_work(*case)[:2] for case in sums],
        list(sums.values()),
    )
    print("MODEL: ranks, seconds to spread, scheduler's share of a core, exchange, efficiency")
    for ranks in RANKS:
        *work, rounds = exchange_work(ranks, GRADIENTS)
        exchange = max(costs @ work, work[1] / LINK_BYTES) + rounds * LATENCY
        print(
            f"{ranks:5} {slowness * spread_bytes(ranks, DATA) / LINK_BYTES:6.1f} s "
            f"{(rest + heartbeat * ranks / heartbeat_interval(ranks)) / 1000:6.1%} "
            f"{exchange:6.2f} s {COMPUTE / (COMPUTE + exchange):5.0%}"
        )
