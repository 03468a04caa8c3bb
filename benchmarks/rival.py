"""A process that trains without nbcluster: `python -m benchmarks.rival keras|stock`.

It reads an expression from standard input, and answers with its value. As `stock`, it trains
together with others in its back end's own way.
"""

import contextlib
import functools
import os
import sys
from importlib import import_module

from benchmarks import input_kinds, workload
from nbcluster.client.in_use import keras_backend
from nbcluster.trainer.core.port_filter import admit_only, listeners

CORES = len(os.sched_getaffinity(0))


def on_tensorflow(is_stock):
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(CORES)
    if not is_stock:
        return {"tf": tf, "keras": import_module("keras")}, contextlib.nullcontext
    keras = import_module("tf_keras")
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    resolver = strategy.cluster_resolver
    peers = [peer.rpartition(":") for peer in resolver.cluster_spec().job_tasks("worker")]
    admit_only(int(peers[resolver.task_id][2]), [host for host, _, _ in peers])
    return {"tf": tf, "keras": keras}, strategy.scope


def on_jax(is_stock):
    import jax
    import keras

    if is_stock:
        address = "{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
        ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        # It would take SIGTERM for a notice, and go on.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(address, ranks, rank, **options)
        keras.utils.set_random_seed(0)
        # Only so does it take arrays, as each process's own rows.
        keras.distribution.set_distribution(
            keras.distribution.DataParallel(auto_shard_dataset=False)
        )
    return {"keras": keras}, contextlib.nullcontext


def on_torch(is_stock):
    import keras
    import torch

    torch.set_num_threads(CORES)
    if is_stock:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        # Keras then wraps each model in DistributedDataParallel.
        torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    return {"keras": keras}, contextlib.nullcontext


def main(role):
    # Libraries also print below Python.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    set_up = {"tensorflow": on_tensorflow, "jax": on_jax, "torch": on_torch}[keras_backend()]
    names, scope = set_up(role == "stock")
    for port in listeners().values() if "MASTER_ADDR" in os.environ else ():
        admit_only(port, [])
    # Tracing a model anew for each round would only make the rounds longer.
    workload.build = functools.cache(workload.build)
    x, y = workload.load()
    names |= {"workload": workload, "input_kinds": input_kinds, "x": x, "y": y}
    for expression in sys.stdin:
        with scope():
            print(eval(expression, names), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
