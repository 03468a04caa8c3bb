"""A process that trains without nbcluster: `python -m benchmarks.rival keras|stock`.

It reads an expression from standard input, and answers with its value.
"""

import contextlib
import functools
import os
import sys

import tensorflow as tf

from benchmarks import input_kinds, workload


def main(role):
    tf.config.threading.set_intra_op_parallelism_threads(len(os.sched_getaffinity(0)))
    if role == "stock":
        import tf_keras as keras

        from nbcluster.trainer.core.port_filter import admit_only

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        resolver = strategy.cluster_resolver
        peers = [peer.rpartition(":") for peer in resolver.cluster_spec().job_tasks("worker")]
        admit_only(int(peers[resolver.task_id][2]), [host for host, _, _ in peers])
        scope = strategy.scope
    else:
        import keras

        scope = contextlib.nullcontext
    # Tracing a model anew for each round would only make the rounds longer.
    workload.build = functools.cache(workload.build)
    x, y = workload.load()
    names = {"workload": workload, "input_kinds": input_kinds, "x": x, "y": y}
    for expression in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr), scope():
            value = eval(expression, names | {"tf": tf, "keras": keras})
        print(value, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
