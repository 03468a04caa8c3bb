"""Step times of nbcluster and its rivals, interleaved: `python -m benchmarks.speed`."""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from benchmarks import workload
from benchmarks.harness import CORES, free_port, pinned_cluster, python

CELL = """
import keras
model = workload.build(keras, name)
seconds = workload.step_seconds(keras, model, x, y, workload.BATCH, workload.STEPS[name])
del keras, model
"""


def rivals(stack, kind, batch, cores, environments=(None, None)):
    """Processes that train at the same time. A step takes as long as the slowest one's."""
    arguments = ["benchmarks.rival", kind, str(batch)]
    processes = [
        stack.enter_context(python(arguments, pinned, environment))
        for pinned, environment in zip(cores, environments, strict=False)
    ]

    def measure(name):
        for process in processes:
            print(name, file=process.stdin, flush=True)
        return max(float(process.stdout.readline()) for process in processes)

    return measure


def start_variants(stack, cluster, splits):
    x, y = workload.load()
    logdir = stack.enter_context(tempfile.TemporaryDirectory())

    def ours(name, workers=2):
        names = {"workload": workload, "name": name, "x": x, "y": y}
        run = cluster.submit(CELL, names, workers=workers, logdir=logdir)
        seconds = run.result()["seconds"]
        if workers == 2:
            splits[name] = run._tracker.record.progress.split
        return seconds

    one_each = [[core] for core in CORES]
    peers = {"worker": [f"127.0.0.1:{free_port()}" for _ in CORES]}
    tasks = [{"cluster": peers, "task": {"type": "worker", "index": i}} for i in range(2)]
    configs = [{"TF_CONFIG": json.dumps(task), "TF_USE_LEGACY_KERAS": "1"} for task in tasks]
    return {
        "nbcluster": ours,
        "stock": rivals(stack, "stock", workload.BATCH, one_each, configs),
        "one worker": lambda name: ours(name, workers=1),
        "plain Keras": rivals(stack, "keras", workload.BATCH, [CORES]),
        "limit": rivals(stack, "keras", workload.BATCH // 2, one_each),
    }


def trivial_cell_seconds(cluster):
    times = []
    for _ in range(20):
        began = time.perf_counter()
        cluster.submit("a = 1").result()
        times.append(time.perf_counter() - began)
    return median(times)


def report(name, times, split):
    ours = times["nbcluster"]

    def ratio(variant):
        return median(theirs / mine for theirs, mine in zip(times[variant], ours, strict=True))

    print(f"\n{name}: median ms a step")
    for variant, seconds in times.items():
        low, middle, high = (1000 * f(seconds) for f in (min, median, max))
        print(f"  {variant:12}{middle:7.2f}   ({low:.2f} to {high:.2f})")
    print(f"  {ratio('stock'):.2f}x stock, {ratio('limit'):.0%} of the limit", end=", ")
    print(f"{ratio('one worker'):.2f}x one worker, {ratio('plain Keras'):.2f}x plain Keras")
    total = split.compute + split.input + split.network
    shares = (f"{part} {getattr(split, part) / total:.0%}" for part in split.__struct_fields__)
    print(f"  our time: {', '.join(shares)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=workload.STEPS, choices=workload.STEPS)
    options = parser.parse_args()
    with ExitStack() as stack:
        cluster, _ = pinned_cluster(stack)
        splits = {}
        variants = start_variants(stack, cluster, splits)
        for name in options.models:
            times = defaultdict(list)
            # The first round warms every process up.
            for round_number in range(options.rounds + 1):
                for variant, measure in variants.items():
                    seconds = measure(name)
                    times[variant] += [seconds] if round_number else []
            report(name, times, splits[name])
        print(f"\nA trivial cell on warm workers: {trivial_cell_seconds(cluster):.3f} s")


if __name__ == "__main__":
    main()
