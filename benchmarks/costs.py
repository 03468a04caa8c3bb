"""What shipping, streaming and size cost: `python -m benchmarks.costs`."""

import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.harness import pinned_cluster

GB = 10**9

# Streaming and control in a trainer: the outbox's thread, and what each step does for them.
STREAMING = """
import keras, threading, time
import tensorflow as tf
cell, spent = tf.distribute.get_strategy().extended.context.cell, [0.0]
def timed(function):
    def call(*arguments):
        began = time.thread_time()
        function(*arguments)
        spent[0] += time.thread_time() - began
    return call
reporter = cell.reporter
reporter.end_batch, reporter.time_step = timed(reporter.end_batch), timed(reporter.time_step)
outbox = time.pthread_getcpuclockid(cell.outbox._thread.ident)
workload.build(keras, name).fit(x, y, batch_size=workload.BATCH, epochs=epochs, verbose=0)
cpu = spent[0] + time.clock_gettime(outbox)
del keras, tf, cell, reporter, timed
"""
GROWTH = """
import keras, time
model = workload.build(keras, "dense")
model.fit(x[:256], y[:256], batch_size=workload.BATCH, verbose=0)
began = time.perf_counter()
model.fit(x, y, batch_size=workload.BATCH, epochs=epochs, verbose=0)
seconds = time.perf_counter() - began
del keras, model
"""


@contextmanager
def peak_growth(processes):
    """Yields a list that ends up with each process's peak memory above where it began."""
    start = [process.memory_info().rss for process in processes]
    peaks, done = [0] * len(processes), threading.Event()

    def sample():
        while not done.wait(0.02):
            for index, process in enumerate(processes):
                with suppress(psutil.Error):
                    peaks[index] = max(peaks[index], process.memory_info().rss - start[index])

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        done.set()
        sampler.join()


def shipping(cluster, sides):
    names = {"array": np.random.default_rng(0).random(GB // 8)}
    seconds = []
    with peak_growth(list(sides.values())) as peaks:
        for _ in range(2):
            began = time.time()
            run = cluster.submit("import time; reached = time.time(); total = array.sum()", names)
            seconds.append(run.result()["reached"] - began)
    first, second = seconds
    print(f"1 GB reaches the cell in {first:.2f} s, then {second:.2f} s: {first / second:.1f}x")
    extra = (f"{side} {peak / GB:.2f}x" for side, peak in zip(sides, peaks, strict=True))
    print(f"  peak extra memory: {', '.join(extra)}")


def streaming(cluster, relays, data, logdir):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in relays)

    def load_during(source, **names):
        began, before = time.perf_counter(), cpu_seconds()
        result = cluster.submit(source, data | names, logdir=logdir).result()
        return (cpu_seconds() - before + result.get("cpu", 0)) / (time.perf_counter() - began) / 2

    for name, epochs in (("dense", 5), ("conv", 1)):
        load_during("x, y")
        # Dask's own heartbeats and monitors run whether or not we stream.
        began, before = time.perf_counter(), cpu_seconds()
        time.sleep(10)
        idle = (cpu_seconds() - before) / (time.perf_counter() - began) / 2
        busy = load_during(STREAMING, name=name, epochs=epochs)
        print(
            f"Streaming and control, {name}: {busy - idle:.1%} of two cores (idle Dask: {idle:.1%})"
        )


def growth(cluster, trainer, data, logdir):
    tenth = {name: data[name][:6000] for name in "xy"}
    for label, names, epochs in (
        ("6,000 rows", tenth, 1),
        ("10x rows", {}, 1),
        ("10x steps", tenth, 10),
    ):
        with peak_growth([trainer]) as peaks:
            result = cluster.submit(
                GROWTH, data | names | {"epochs": epochs}, logdir=logdir
            ).result()
        print(f"{label:11}{result['seconds']:6.2f} s, trainer's peak +{peaks[0] / 1e6:.0f} MB")


def main():
    with ExitStack() as stack:
        logdir = stack.enter_context(tempfile.TemporaryDirectory())
        cluster, nodes = pinned_cluster(stack)
        nodes = [psutil.Process(node.pid) for node in nodes]
        trainer = psutil.Process(cluster.submit("import os; pid = os.getpid()").result()["pid"])
        kernel = psutil.Process()
        sides = {"kernel": kernel, "scheduler": nodes[0], "worker": nodes[1], "trainer": trainer}
        shipping(cluster, sides)
        data = dict(zip("xy", workload.load(), strict=True), workload=workload)
        streaming(cluster, [kernel, *nodes], data, logdir)
        growth(cluster, trainer, data, logdir)


if __name__ == "__main__":
    main()
