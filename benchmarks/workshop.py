"""A room of students on two workers: `python -m benchmarks.workshop [--clients 30]`.

Each has a connection of their own to `nbcluster serve`. All start a cell at the same moment, and
each must get back the model for their own data.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack, chdir

import numpy as np
import psutil

import nbcluster
from benchmarks.harness import CORES, python
from tests.support import trainers_of

CELL = """
import keras
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.2), "mse")
model.fit(x, slope * x, batch_size=32, epochs=5, verbose=0)
print("student", slope)
"""


def start(stack, arguments, ready, cores=CORES):
    process = stack.enter_context(python(["nbcluster.cli", *arguments], cores))
    assert any(ready in line for line in process.stdout), f"{arguments[0]} did not start"
    return psutil.Process(process.pid)


def megabytes(process):
    return process.memory_info().rss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=30)
    slopes = range(1, parser.parse_args().clients + 1)
    x = np.random.default_rng(0).normal(size=(512, 1)).astype("float32")

    with ExitStack() as stack:
        stack.enter_context(chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        scheduler = start(stack, ["serve", "--host=127.0.0.1", "--port=0"], "%cluster connect")
        workers = [start(stack, ["join", "cluster.json"], "Joined", [core]) for core in CORES]
        empty = peak = megabytes(scheduler)
        clusters = [
            stack.enter_context(nbcluster.connect("cluster.json", user=f"student-{slope}"))
            for slope in slopes
        ]
        began, most_trainers = time.monotonic(), 0
        runs = [
            cluster.submit(CELL, {"x": x, "slope": slope}, logdir=f"logs/{slope}")
            for cluster, slope in zip(clusters, slopes, strict=True)
        ]
        while not all(run.state.ended for run in runs):
            peak = max(peak, megabytes(scheduler))
            most_trainers = max(most_trainers, *(len(trainers_of(worker)) for worker in workers))
            time.sleep(0.5)
        seconds = time.monotonic() - began

        for run, slope in zip(runs, slopes, strict=True):
            np.testing.assert_allclose(run.result()["model"].get_weights()[0], slope, atol=1e-3)
            assert run.logs() == f"student {slope}\n"
        summaries = clusters[0]._session.connection.summaries()

    print("user        workers  waited      ran")
    for run in summaries:
        print(f"{run.user:11} {run.workers:7} {run.seconds_waited:5.1f} s {run.seconds_run:6.1f} s")
    waits = [run.seconds_waited for run in summaries]
    print(f"All {len(runs)} got their own model, in {seconds:.0f} s.")
    print(f"Wait: median {statistics.median(waits):.0f} s, longest {max(waits):.0f} s.")
    print(f"Scheduler's memory: {empty:.0f} MB before the first client, {peak:.0f} MB at most.")
    print(f"Trainers on one worker: {most_trainers} at most.")


if __name__ == "__main__":
    main()
