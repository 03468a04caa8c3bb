"""What the kernel and the scheduler carry as workers are added. As root:

`python -m benchmarks.many_workers [data] [checkpoints] [steps]`

The kernel, the scheduler and each worker have a network namespace, whose link is capped. With
`data` and `steps`, it ends with a model of larger gangs.
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import dask.config
import numpy as np

import nbcluster
from benchmarks import scaling_model
from tests.cluster.faults.bed import Bed
from tests.support import wait_until
from tests.support.sockets import socket_bytes

PAYLOAD = 64_000_000
LINK_BITS = 200_000_000
STEP_SECONDS, WINDOW_SECONDS = 0.1, 10
# Reports slow down over a run's first seconds.
SETTLE_SECONDS = 12
QUIET_DASK = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
}
STEPS = f"""
import time, nbcluster
for step in nbcluster.epochs(10**6):
    time.sleep({STEP_SECONDS})
    print(step)
"""
LOSES_A_RANK = f"""
import os, time, torch, nbcluster
weights = torch.nn.Embedding({PAYLOAD // 4000}, 1000, _weight=torch.zeros({PAYLOAD // 4000}, 1000))
for epoch in nbcluster.epochs(2, state=weights):
    if epoch == 0:
        weights.weight.data.normal_(generator=torch.Generator().manual_seed(seed))
    elif nbcluster.rank() == 0 and not os.path.exists(marker):
        os.mkdir(marker)
        os._exit(1)
    torch.distributed.barrier()
is_restored = bool(weights.weight.any())
del weights
"""


class CappedBed(Bed):
    def connect(self, user=None):
        self.kernel = self.network.add_host()
        self._cap(1, "bridge")
        self._cap(self.kernel)
        with self.network.on(self.kernel):
            return self.enter_context(nbcluster.connect(self.address))

    def add_worker(self):
        self._cap(super().add_worker())

    def _cap(self, host, device="wire"):
        cap = f"qdisc add dev {device} root tbf rate {LINK_BITS} burst 256kb latency 50ms"
        subprocess.run(["tc", "-n", self.network.name(host), *cap.split()], check=True)

    def traffic(self):
        """At the scheduler: from the kernel, to the kernel, from workers and to workers."""
        totals, kernel = np.zeros((2, 2)), self.network.address(self.kernel)
        for host, *counts in self.cluster.client.run_on_scheduler(socket_bytes):
            totals[int(host != kernel)] += counts
        return totals.ravel()

    def kernel_sent(self):
        return sum(sent for _, _, sent in socket_bytes())


def data(bed, workers):
    def send(array):
        source = "assert int(data[::4096].sum()) == total"
        names = {"data": array, "total": int(array[::4096].sum())}
        run = bed.cluster.submit(source, names, workers=workers)
        began = time.perf_counter()
        run.result()
        return time.perf_counter() - began

    send(np.zeros(8))
    before, sent = bed.traffic(), bed.kernel_sent()
    seconds = send(np.frombuffer(os.urandom(PAYLOAD), "uint8"))
    into, _, _, out = (bed.traffic() - before) / PAYLOAD
    print(
        f"kernel sends {(bed.kernel_sent() - sent) / PAYLOAD:.3f}, scheduler takes {into:.3f} and "
        f"sends {out:.3f}; at all workers in {seconds:.1f} s, "
        f"{seconds * LINK_BITS / 8 / PAYLOAD:.2f} times one copy's time"
    )
    return {"seconds": seconds}


def checkpoints(bed, workers):
    names, before = {"seed": workers, "marker": str(bed.folder / f"lost-{workers}")}, bed.traffic()
    with dask.config.set({"nbcluster.checkpoint.share": 1, "nbcluster.store.runs": False}):
        run = bed.cluster.submit(LOSES_A_RANK, names, workers=workers)
        assert run.result()["is_restored"]
    _, mirrored, into, out = (bed.traffic() - before) / PAYLOAD
    print(
        f"scheduler takes {into:.3f}, sends {out:.3f} to workers for a recovery, "
        f"and {mirrored:.3f} to the kernel"
    )


def steps(bed, workers):
    def count(dask_scheduler):
        from collections import Counter
        from time import process_time

        def counted(name, handler):
            def call(*arguments, **options):
                dask_scheduler.heard[name] += 1
                return handler(*arguments, **options)

            return call

        if not hasattr(dask_scheduler, "heard"):
            dask_scheduler.heard = Counter()
            for table, name in (
                (dask_scheduler.stream_handlers, "nbcluster_report"),
                (dask_scheduler.handlers, "nbcluster_events"),
                (dask_scheduler.handlers, "heartbeat_worker"),
            ):
                table[name] = counted(name, table[name])
        names = "nbcluster_report", "nbcluster_events", "heartbeat_worker"
        return [*map(dask_scheduler.heard.__getitem__, names), 1000 * process_time()]

    def window():
        before = bed.cluster.client.run_on_scheduler(count)
        time.sleep(WINDOW_SECONDS)
        return np.subtract(bed.cluster.client.run_on_scheduler(count), before) / WINDOW_SECONDS

    idle = window()
    run = bed.cluster.submit(STEPS, {}, workers=workers)
    wait_until(lambda: run.epoch)
    time.sleep(SETTLE_SECONDS)
    first, busy = run.epoch, window()
    rate = (run.epoch - first) / WINDOW_SECONDS
    run.stop()
    run.wait()
    print(
        f"a step: {busy[0] / rate:.2f} reports, {busy[1] / rate:.2f} polls and "
        f"{(busy[3] - idle[3]) / rate:.2f} ms of CPU over idle, at {rate:.1f} steps a second; "
        f"idle, a second: {idle[2]:.1f} heartbeats and {idle[3]:.1f} ms"
    )
    return {"heartbeats": busy[2], "busy_ms": busy[3]}


def main():
    parts = {part.__name__: part for part in (data, checkpoints, steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*parts, []], metavar="PART")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8, 16])
    arguments, figures = parser.parse_args(), {name: {} for name in parts}
    warnings.simplefilter("ignore", nbcluster.ClusterWarning)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        CappedBed(Path(folder), 1, **QUIET_DASK) as bed,
    ):
        for workers in arguments.workers:
            bed.keep(workers)
            for name in arguments.parts or parts:
                print(f"{workers:3} workers, {name}: ", end="", flush=True)
                figures[name][workers] = parts[name](bed, workers)
    if figures["data"] and len(figures["steps"]) > 2:
        scaling_model.report(figures["data"], figures["steps"], PAYLOAD, LINK_BITS / 8)


if __name__ == "__main__":
    main()
