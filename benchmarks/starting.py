"""What a new trainer costs on warm workers, beside one import: `python -m benchmarks.starting`."""

import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, chdir
from pathlib import Path
from statistics import median

import dask.config

import nbcluster
from benchmarks.harness import pinned_cluster

ROUNDS = 5
CELL = "import keras; total = float(keras.ops.sum(keras.ops.ones(3))); del keras"
DIES_ONCE = """
import nbcluster, os, time
if nbcluster.rank() == 0 and not os.path.exists(mark):
    with open(mark, "w") as file:
        file.write(str(time.time()))
    os.kill(os.getpid(), 9)
"""


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cases(cluster):
    def one_import(number):
        command = [sys.executable, "-c", "import tensorflow, keras"]
        return timed(lambda: subprocess.run(command, check=True, capture_output=True))

    def new_gang(number):
        with dask.config.set({"nbcluster.cpu-devices": 2 + number % 4}):
            return timed(lambda: cluster.submit(CELL, workers=2).result())

    def newcomer(number):
        with nbcluster.connect(cluster.client.scheduler.address, user=f"new-{number}") as own:
            return timed(lambda: own.submit(CELL, workers=2).result())

    def restart(number):
        mark = Path(f"killed-{number}").resolve()
        cluster.submit(DIES_ONCE + CELL, {"mark": str(mark)}, workers=2).result()
        return time.time() - float(mark.read_text())

    return one_import, new_gang, newcomer, restart


def main():
    warnings.simplefilter("ignore", nbcluster.ClusterWarning)
    with ExitStack() as stack:
        cluster, _ = pinned_cluster(stack)
        stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        cluster.submit(CELL, workers=2).result()
        measures = cases(cluster)
        rounds = [[measure(number) for measure in measures] for number in range(ROUNDS)]
    for index, measure in enumerate(measures):
        seconds = [times[index] for times in rounds]
        share = median(times[index] / times[0] for times in rounds)
        spread = f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"{measure.__name__.replace('_', ' '):11} {spread}, {share:.0%} of one import")


if __name__ == "__main__":
    main()
