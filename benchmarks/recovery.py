"""How long recovery takes. `python -m benchmarks.recovery`, as root.

The seconds from each kind of fault to its being noticed, and to the run being back at its
checkpoint with its step traced.
"""

import signal
import statistics
import tempfile
import time
from pathlib import Path

import dask.config

from benchmarks import workload
from tests.cluster.faults.bed import Bed
from tests.support import wait_until

ROUNDS = 3
ENDLESS = """
import keras, os
print("trainer", os.getpid())
model = workload.build(keras, "dense")
model.fit(x, y, batch_size=workload.BATCH, epochs=10**6, verbose=0)
"""


def servers_are_idle(bed):
    servers = [child for host in bed.workers for child in bed.processes_on(host)[0].children()]
    return all(server.cpu_percent(0.3) < 5 for server in servers)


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
    for name, (strike, mend) in faults(bed).items():
        times = [one_fault(bed, run, number % 2, strike, mend) for number in range(ROUNDS)]
        noticed, resumed = map(spread, zip(*times, strict=True))
        print(f"{name:18} noticed after {noticed} s, training again after {resumed} s", flush=True)


def one_fault(bed, run, rank, strike, mend):
    wait_until(lambda: run.scalars and servers_are_idle(bed))
    host, trainer = bed.trainer_of(run, rank)
    began = time.monotonic()
    strike(host, trainer)
    wait_until(lambda: run.state == "recovering")
    noticed = time.monotonic() - began
    mend(host)
    wait_until(lambda: run.state == "running")
    return noticed, time.monotonic() - began


def spread(seconds):
    return f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"


def main():
    x, y = workload.load()
    names = {"workload": workload, "x": x, "y": y}
    with (
        tempfile.TemporaryDirectory() as folder,
        Bed(Path(folder), workers=2) as bed,
        dask.config.set({"nbcluster.stall-timeout": "5s"}),
    ):
        recovery(bed, names)


if __name__ == "__main__":
    main()
