"""An input-bound fit on one and two pinned workers, by pipeline: `python -m benchmarks.inputs`.

The limit is two processes that each decode and train on half of the images, and never meet.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import select
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median

from benchmarks import input_kinds
from benchmarks.harness import CORES, free_port, pinned_cluster, python

CELL = """
import keras, tensorflow as tf
data = shipped if kind == "plain cell" else input_kinds.dataset(tf, keras, kind, folder)
seconds = input_kinds.epoch_seconds(tf, keras, data)
del keras, tf, data
"""


def serve(role, folder):
    """A process without nbcluster. It reads a kind from standard input, and answers in seconds."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    batch, scope = input_kinds.BATCH, contextlib.nullcontext
    if role == "stock":
        import tf_keras as keras

        from nbcluster.trainer.core.port_filter import admit_only

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        resolver, scope = strategy.cluster_resolver, strategy.scope
        address = resolver.cluster_spec().task_address("worker", resolver.task_id)
        admit_only(int(address.rpartition(":")[2]), [])
    else:
        import keras

        batch //= 2
    for kind in map(str.strip, sys.stdin):
        with contextlib.redirect_stdout(sys.stderr), scope():
            data = input_kinds.dataset(tf, keras, kind, folder, batch)
            seconds = input_kinds.epoch_seconds(tf, keras, data, batch)
        print(seconds, flush=True)


def rivals(stack, role, folder, environments=(None, None)):
    arguments = ["benchmarks.inputs", "--serve", role, folder]
    processes = [
        stack.enter_context(python(arguments, [core], environment))
        for core, environment in zip(CORES, environments, strict=True)
    ]

    def measure(kind):
        for process in processes:
            print(kind, file=process.stdin, flush=True)
        # One that has lost its peer would wait for ever.
        while len(select.select([p.stdout for p in processes], [], [], 0)[0]) < len(processes):
            if any(process.poll() is not None for process in processes):
                raise SystemExit(f"A process of the variant {role!r} has ended. Run this again.")
            time.sleep(0.1)
        return max(float(process.stdout.readline()) for process in processes)

    return measure


def start_variants(stack, images):
    whole, half, logdir = (stack.enter_context(tempfile.TemporaryDirectory()) for _ in range(3))
    variants = {"limit": rivals(stack, "limit", half)}
    if importlib.util.find_spec("tf_keras"):
        peers = {"worker": [f"127.0.0.1:{free_port()}" for _ in CORES]}
        tasks = [{"cluster": peers, "task": {"type": "worker", "index": i}} for i in range(2)]
        configs = [{"TF_CONFIG": json.dumps(task), "TF_USE_LEGACY_KERAS": "1"} for task in tasks]
        variants["stock"] = rivals(stack, "stock", whole, configs)
    cluster, _ = pinned_cluster(stack)
    import keras
    import tensorflow as tf

    input_kinds.write(whole, images)
    input_kinds.write(half, images // 2)
    with contextlib.redirect_stdout(sys.stderr):
        shipped = input_kinds.dataset(tf, keras, "plain cell", whole)

    def ours(kind, workers):
        names = {"input_kinds": input_kinds, "kind": kind, "folder": whole}
        names["shipped"] = shipped if kind == "plain cell" else None
        return cluster.submit(CELL, names, workers=workers, logdir=logdir).result()["seconds"]

    return {"one": lambda kind: ours(kind, 1), "two": lambda kind: ours(kind, 2)} | variants


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--images", type=int, default=1024)
    parser.add_argument("--kinds", nargs="+", default=input_kinds.KINDS, choices=input_kinds.KINDS)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(*options.serve)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with ExitStack() as stack:
        variants = start_variants(stack, options.images)
        print("| Pipeline | One worker, s | Two workers | Stock, two workers | Limit |")
        print("|---|---|---|---|---|")
        for kind in options.kinds:
            times = defaultdict(list)
            for _ in range(options.rounds):
                for name, measure in variants.items():
                    times[name].append(measure(kind))
            ratios = [
                f"{median(a / b for a, b in zip(times['one'], times[name], strict=True)):.2f}x"
                if name in variants
                else "-"
                for name in ("two", "stock", "limit")
            ]
            print(f"| {kind} | {median(times['one']):.1f} | {' | '.join(ratios)} |", flush=True)
    return None


if __name__ == "__main__":
    main()
