"""Unequal workers: `--balance` against an even split. `python -m benchmarks.unequal`.

Each worker has a core of its own, but two busy processes share the second one's.
"""

import statistics
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack

from benchmarks import workload
from benchmarks.harness import CORES, pinned_cluster

BATCH, ROUNDS = 512, 3
STEPS = {"conv": 20, "transformer": 16}
# The first fit lets the shares settle.
CELL = """
import keras
model = workload.build(keras, kind)
model.fit(x[: 12 * batch], y[: 12 * batch], batch_size=batch, verbose=0)
seconds = workload.step_seconds(keras, model, x, y, batch, steps)
del keras, model
"""


def main():
    warnings.filterwarnings("ignore", "(?s).*of the training time")
    x, y = workload.load()
    rows = BATCH * max(STEPS.values())
    names = {"workload": workload, "x": x[:rows], "y": y[:rows], "batch": BATCH}
    with ExitStack() as stack:
        logdir = stack.enter_context(tempfile.TemporaryDirectory())
        cluster, _ = pinned_cluster(stack)

        def step(kind, **flags):
            given = names | {"kind": kind, "steps": STEPS[kind]}
            return cluster.submit(CELL, given, logdir=logdir, **flags).result()["seconds"]

        equal = {kind: step(kind) for kind in STEPS}
        for _ in range(2):
            busy = ["taskset", "-c", str(CORES[1]), sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(busy)).kill)
        for kind in STEPS:
            pairs = [(step(kind), step(kind, balance=True)) for _ in range(ROUNDS)]
            even, balanced = map(statistics.median, zip(*pairs, strict=True))
            slowdown = even / equal[kind]
            print(
                f"{kind:12} the slow worker is {slowdown:.1f} times as slow; even {even * 1e3:.0f} "
                f"ms, balanced {balanced * 1e3:.0f} ms: {even / balanced:.2f}x, of at most "
                f"{(1 + slowdown) / 2:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
