"""The share of training that checkpoints take. `python -m benchmarks.checkpoints`.

"held" is the time for which rank 0 did not train: the survey as each loop begins, and each write.
"sending" is the CPU time of the scheduler, the workers and this process, over what they use in a
run that saves only once and is not stored, as a share of all cores.
"""

import os
import tempfile
import warnings

import dask.config
import psutil

import nbcluster
from benchmarks import workload
from nbcluster.protocol.events import Checkpointed
from tests.support import events_of

# The model, its calls of `fit`, and their epochs. Short epochs are the worst case, since each
# offers a checkpoint.
CASES = [("dense", 1, 120), ("conv", 1, 30), ("dense", 60, 1), ("conv", 1, 6)]
ROWS = 20 * workload.BATCH
CELL = """
import contextlib, keras, time
from unittest import mock
from nbcluster.trainer.checkpoint.saved_loops import Checkpoints, SavedLoop

@contextlib.contextmanager
def stopwatch(spent):
    began = time.perf_counter()
    yield
    spent.append(time.perf_counter() - began)

def timed(owner, name, spent):
    # A wrapper written here would be a frame of the cell's, and the survey would cover its locals.
    return mock.patch.object(owner, name, stopwatch(spent)(getattr(owner, name)))

def train():
    model, spent = workload.build(keras, kind), []
    with timed(Checkpoints, "begin", spent), timed(SavedLoop, "_save", spent):
        began = time.perf_counter()
        for _ in range(fits):
            model.fit(x, y, batch_size=workload.BATCH, epochs=epochs, verbose=0)
    return sum(spent), time.perf_counter() - began

held, seconds = train()
del train, timed, stopwatch, Checkpoints, SavedLoop
"""


def cpu_seconds():
    """Of this process and its children, without their children, the trainers."""
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (this, *this.children()))


def measure(cluster, names, folder):
    before = cpu_seconds()
    run = cluster.submit(CELL, names, logdir=folder)
    result = run.result()
    load = (cpu_seconds() - before) / result["seconds"] / os.cpu_count()
    return result["seconds"], len(events_of(run, Checkpointed)), result["held"], load


def main():
    # The dense network is too small for two workers, and each run says so.
    warnings.filterwarnings("ignore", ".*went on the network")
    x, y = workload.load()
    data = {"workload": workload, "x": x[:ROWS], "y": y[:ROWS]}
    with tempfile.TemporaryDirectory() as folder, nbcluster.connect(workers=2) as cluster:
        # Long enough for the trainers to have started.
        measure(cluster, data | {"kind": "dense", "fits": 1, "epochs": 60}, folder)
        for kind, fits, epochs in CASES:
            names = data | {"kind": kind, "fits": fits, "epochs": epochs}
            seconds, count, held, load = measure(cluster, names, folder)
            with dask.config.set({"nbcluster.checkpoint.share": 0, "nbcluster.store.runs": False}):
                *_, load_without = measure(cluster, names, folder)
            print(
                f"{kind:6} {fits:2} x {epochs:3} epochs, {seconds:3.0f} s, {count:2} checkpoints: "
                f"held {held / seconds:.1%}, sending {load - load_without:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
