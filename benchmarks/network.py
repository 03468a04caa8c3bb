"""Slow networks: the dense model over a 100 Mbit/s link. `python -m benchmarks.network`, as root.

Both workers are in network namespaces of their own, and the scheduler and this process are in
the first one's.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from benchmarks import workload
from benchmarks.harness import pinned_cluster

HOSTS = ("10.77.0.1", "10.77.0.2")
CAP = "tbf rate 100mbit burst 256kb latency 50ms"
MODES = {
    "exact": {},
    "--compress fp16": {"compress": "fp16"},
    "--sync-every 16": {"sync_every": 16},
    "--sync-every 32": {"sync_every": 32},
}
CELL = """
import keras, time
model = workload.build(keras, "dense")
began = time.perf_counter()
model.fit(x, y, batch_size=workload.BATCH, epochs=2, verbose=0)
seconds = time.perf_counter() - began
accuracy = model.evaluate(*test, batch_size=1000, verbose=0)[1]
del keras, model
"""


def run(command):
    subprocess.run(command.split(), check=True)


def measure(other_namespace):
    x, y = workload.load()
    names = {"workload": workload, "x": x, "y": y, "test": workload.load("t10k")}
    with ExitStack() as stack:
        logdir = stack.enter_context(tempfile.TemporaryDirectory())
        cluster, _ = pinned_cluster(stack, HOSTS, ((), ("ip", "netns", "exec", other_namespace)))
        exact = None
        for mode, flags in MODES.items():
            result = cluster.submit(CELL, names, seed=0, logdir=logdir, **flags).result()
            seconds, accuracy = result["seconds"], result["accuracy"]
            exact = exact or seconds
            print(
                f"{mode:18}{seconds:6.1f} s {exact / seconds:5.1f}x  test accuracy {accuracy:.2%}"
            )


def main():
    first, second = spaces = [f"nbcluster-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        for space in spaces:
            run(f"ip netns add {space}")
            stack.callback(run, f"ip netns delete {space}")
        run(f"ip link add wire netns {first} type veth peer name wire netns {second}")
        for space, host in zip(spaces, HOSTS, strict=True):
            run(f"ip -n {space} address add {host}/24 dev wire")
            run(f"ip -n {space} link set lo up")
            run(f"ip -n {space} link set wire up")
            run(f"tc -n {space} qdisc replace dev wire root {CAP}")
        inside = ["ip", "netns", "exec", first, sys.executable, "-m", "benchmarks.network", second]
        subprocess.run(inside, check=True)


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
