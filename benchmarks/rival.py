"""A process that trains without nbcluster: `python -m benchmarks.rival keras|stock BATCH`.

It reads a model's name from standard input, and answers with the seconds that a step took.
"""

import contextlib
import os
import sys

import tensorflow as tf

from benchmarks import workload


def main(kind, batch):
    tf.config.threading.set_intra_op_parallelism_threads(len(os.sched_getaffinity(0)))
    if kind == "stock":
        import tf_keras as keras

        from nbcluster.trainer.core.port_filter import admit_only

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        resolver = strategy.cluster_resolver
        address = resolver.cluster_spec().task_address("worker", resolver.task_id)
        admit_only(int(address.rpartition(":")[2]), [])
        scope = strategy.scope
    else:
        import keras

        scope = contextlib.nullcontext
    x, y = workload.load()
    models = {}
    for name in map(str.strip, sys.stdin):
        if name not in models:
            with scope():
                models[name] = workload.build(keras, name)
        print(workload.step_seconds(keras, models[name], x, y, batch, workload.STEPS[name]))
        sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
