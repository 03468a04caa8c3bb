"""What recovery costs. `python -m benchmarks.recovery`, as root.

First the share of training time that checkpoints take, then the seconds from each kind of fault
to its being noticed, and to the run being back at its checkpoint with its step traced.
"""

import signal
import tempfile
import time
from pathlib import Path

import dask.config

from benchmarks import workload
from nbcluster.protocol.events import Checkpointed
from tests.faults.bed import Bed
from tests.support import events_of, wait_until

# The model, its calls of `fit`, and their epochs.
CASES = [("dense", 1, 200), ("conv", 1, 40), ("conv", 1, 6), ("dense", 100, 1)]
OVERHEAD = """
import keras, time
from unittest import mock
from nbcluster.trainer.checkpoints import SavedLoop

def timed(name, spent):
    original = getattr(SavedLoop, name)
    def call(loop, *arguments):
        began = time.perf_counter()
        original(loop, *arguments)
        spent.append(time.perf_counter() - began)
    return mock.patch.object(SavedLoop, name, call)

def train():
    model, spent = workload.build(keras, kind), []
    # The survey as a loop begins, and each checkpoint.
    with timed("__init__", spent), timed("_save", spent):
        began = time.perf_counter()
        for _ in range(fits):
            model.fit(x[:rows], y[:rows], batch_size=workload.BATCH, epochs=epochs, verbose=0)
    return sum(spent), time.perf_counter() - began

held, seconds = train()
"""
ENDLESS = """
import keras, os
print("trainer", os.getpid())
model = workload.build(keras, "dense")
model.fit(x, y, batch_size=workload.BATCH, epochs=10**6, verbose=0)
"""


def overhead(bed, names):
    # Short epochs are the worst case, since each offers a checkpoint.
    for kind, fits, epochs in CASES:
        given = names | {"kind": kind, "rows": 2560, "fits": fits, "epochs": epochs}
        run = bed.cluster.submit(OVERHEAD, given, logdir=bed.folder / "logs")
        result, count = run.result(), len(events_of(run, Checkpointed))
        print(
            f"{kind:6} {fits} x {epochs} epochs, {result['seconds']:.0f} s, {count} checkpoints: "
            f"{result['held'] / result['seconds']:.1%}"
        )


def spares_are_ready(bed):
    trainers = [child for host in bed.workers for child in bed.processes_on(host)[1:]]
    idle = [child for child in trainers if child.cpu_percent(0.3) < 5]
    return len(idle) >= len(bed.workers)


def faults(bed):
    def replace(host):
        bed.kill(host)
        bed.add_worker(host)

    return {
        "trainer killed": (lambda host, trainer: trainer.kill(), lambda host: None),
        "machine killed": (lambda host, trainer: bed.kill(host), bed.add_worker),
        "SIGTERM": (lambda host, trainer: bed.workers[host].terminate(), replace_after(bed)),
        "trainer frozen": (lambda host, trainer: trainer.suspend(), lambda host: None),
        "machine frozen": (lambda host, trainer: bed.signal(host, signal.SIGSTOP), replace),
        "machine unplugged": (
            lambda host, trainer: bed.network.plug(host, False),
            lambda host: bed.network.plug(host, True),
        ),
    }


def replace_after(bed):
    def replace(host):
        bed.workers[host].wait()
        bed.add_worker(host)

    return replace


def recovery(bed, names):
    run = bed.cluster.submit(ENDLESS, names, workers=2, max_restarts=99, logdir=bed.folder / "logs")
    for number, (name, (strike, mend)) in enumerate(faults(bed).items()):
        wait_until(lambda: run.scalars and spares_are_ready(bed))
        host, trainer = bed.trainer_of(run, number % 2)
        began = time.monotonic()
        strike(host, trainer)
        wait_until(lambda: run.state == "recovering")
        noticed = time.monotonic() - began
        mend(host)
        wait_until(lambda: run.state == "running")
        resumed = time.monotonic() - began
        print(f"{name:18} noticed after {noticed:4.1f} s, training again after {resumed:4.1f} s")


def main():
    x, y = workload.load()
    names = {"workload": workload, "x": x, "y": y}
    with tempfile.TemporaryDirectory() as folder, Bed(Path(folder), workers=2) as bed:
        overhead(bed, names)
        with dask.config.set({"nbcluster.stall-timeout": "5s"}):
            recovery(bed, names)


if __name__ == "__main__":
    main()
