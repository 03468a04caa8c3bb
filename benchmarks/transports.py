"""One sum between two pinned processes, by each transport: `python -m benchmarks.transports`.

Gloo comes from PyTorch, and is left out if that is not installed.
"""

import importlib.util
import sys
import time
from contextlib import ExitStack
from statistics import median
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import CORES, free_port, python

SIZES = {"8 bytes": (2, 300), "1 MB": (250_000, 100), "32 MB": (8_000_000, 5)}
ROUNDS = 5


def ours(rank, hosts, ports):
    from nbcluster.trainer.core.collective.connecting import connect

    spec = SimpleNamespace(strategy="auto", limits=SimpleNamespace(start_seconds=120))
    peers = [f"{host}:{port}" for host, port in zip(hosts, ports, strict=True)]
    return connect(SimpleNamespace(spec=spec, peers=peers, rank=rank)).sum


def gloo(rank, port):
    import torch
    import torch.distributed as dist

    from nbcluster.trainer.core.port_filter import admit_only

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    admit_only(int(port), [])
    return lambda values: dist.all_reduce(torch.from_numpy(values.copy()))


def grpc(rank, ports):
    import tensorflow as tf
    from tensorflow.python.ops import collective_ops

    from nbcluster.trainer.core.port_filter import admit_only

    peers = tf.train.ClusterSpec({"worker": [f"127.0.0.1:{port}" for port in ports]})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        peers, task_type="worker", task_id=rank, rpc_layer="grpc"
    )
    tf.distribute.MultiWorkerMirroredStrategy(resolver)
    admit_only(int(ports[rank]), [])
    return lambda values: collective_ops.all_reduce_v2(values, 2, 1000, len(values))


def serve(rank, *ports):
    sums = {
        "Shared memory": ours(rank, ["127.0.0.1", "127.0.0.1"], ports[:2]),
        "TCP": ours(rank, ["127.0.0.1", "127.0.0.2"], ports[2:4]),
        "TensorFlow's ring": grpc(rank, ports[4:6]),
    }
    if importlib.util.find_spec("torch"):
        sums["Gloo"] = gloo(rank, ports[6])

    def seconds(add, values, count):
        add(values)
        began = time.perf_counter()
        for _ in range(count):
            add(values)
        return (time.perf_counter() - began) / count

    print(f"| Milliseconds | {' | '.join(sums)} |\n|{'---|' * (len(sums) + 1)}")
    for title, (numbers, count) in SIZES.items():
        values = np.ones(numbers, "float32")
        rounds = [[seconds(add, values, count) for add in sums.values()] for _ in range(ROUNDS)]
        times = (f"{1000 * median(each):.3g}" for each in zip(*rounds, strict=True))
        print(f"| {title} | {' | '.join(times)} |", flush=True)
    print(flush=True)
    sys.stdin.read()


def main():
    ports, loopback = [str(free_port()) for _ in range(7)], {"GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        first, _ = (
            stack.enter_context(python(["benchmarks.transports", str(r), *ports], [core], loopback))
            for r, core in enumerate(CORES)
        )
        while line := first.stdout.readline().strip():
            print(line)


if __name__ == "__main__":
    serve(int(sys.argv[1]), *sys.argv[2:]) if sys.argv[1:] else main()
