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

OVERHEAD = """
import keras, time
from nbcluster.trainer.checkpoints import SavedLoop
spent, save = [], SavedLoop._save
def timed(*arguments):
    began = time.perf_counter()
    save(*arguments)
    spent.append(time.perf_counter() - began)
SavedLoop._save = timed
model = workload.build(keras, kind)
began = time.perf_counter()
try:
    model.fit(x[:rows], y[:rows], batch_size=workload.BATCH, epochs=epochs, verbose=0)
finally:
    SavedLoop._save = save
seconds = time.perf_counter() - began
del keras, model, save, timed, SavedLoop
"""
ENDLESS = """
import keras, os
print("trainer", os.getpid())
model = workload.build(keras, "dense")
model.fit(x, y, batch_size=workload.BATCH, epochs=10**6, verbose=0)
"""


def overhead(bed, names):
    # Short epochs are the worst case, since each offers a checkpoint.
    for kind, rows, epochs in (("dense", 2560, 40), ("conv", 2560, 6)):
        given = names | {"kind": kind, "rows": rows, "epochs": epochs}
        run = bed.cluster.submit(OVERHEAD, given, logdir=bed.folder / "logs")
        result = run.result()
        held, count = sum(result["spent"]) / result["seconds"], len(events_of(run, Checkpointed))
        print(f"{kind:6} {count} checkpoints in {result['seconds']:.0f} s took {held:.1%}")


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
