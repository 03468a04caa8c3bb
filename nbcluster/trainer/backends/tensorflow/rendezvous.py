"""Starting TensorFlow on this rank's devices, and meeting the other ranks."""

import os
import socket
import sys
import time
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.eager import context as eager

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.strategy_choice import Choice, choose
from nbcluster.trainer.core import peers, port_filter
from nbcluster.trainer.core.collective.all_reduce import AllReduce
from nbcluster.trainer.core.collective.connecting import connect

_SWITCH_SECONDS = 0.0005


def form_gang(order: Execute) -> Gang:
    """Once in a process's life: TensorFlow cannot change its peers or devices."""
    spec = order.spec
    addresses = peers.addresses(order)
    is_spread = len({host for host, _ in addresses}) > 1
    _configure_devices(spec.cpu_devices, peers.own_cores(order), is_spread=is_spread)
    gpus = len(tf.config.get_visible_devices("GPU"))
    choice = choose(spec.strategy, len(addresses), gpus, spec.cpu_devices)
    kind = choice.device
    if choice.strategy == "none":
        return Gang(AllReduce(), [tf.config.list_logical_devices(kind)[0].name])

    # It has closed the rank's port again before TensorFlow's server opens it.
    hosts = connect(order)
    # A sum takes the GIL several times, and would wait 5 ms for an input's thread at each.
    sys.setswitchinterval(_SWITCH_SECONDS)
    if choice.strategy == "mirrored":
        # It takes NCCL for GPUs by itself.
        devices = [device.name for device in tf.config.list_logical_devices(kind)]
        strategy = tf.distribute.MirroredStrategy(devices)
    else:
        # gRPC would send even loopback traffic to a configured proxy, and hang.
        os.environ["no_grpc_proxy"] = ",".join(h for h, _ in addresses)  # noqa: SIM112
        strategy = _multi_worker_strategy(order, choice)
        port_filter.admit_only(addresses[order.rank][1], [h for h, _ in addresses])
        _await_peers(order)
    return Gang(hosts, strategy.extended.worker_devices, strategy, is_spread=is_spread)


def _configure_devices(cpu_devices: int, cores: int, *, is_spread: bool) -> None:
    if cpu_devices > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        layout = [tf.config.LogicalDeviceConfiguration()] * cpu_devices
        tf.config.set_logical_device_configuration(cpu, layout)
    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        tf.config.threading.set_intra_op_parallelism_threads(cores)
    if is_spread and cores == 1 and "TF_NUM_INTEROP_THREADS" not in os.environ:
        # One thread waits for the network while the other goes on with the backward pass.
        tf.config.threading.set_inter_op_parallelism_threads(2)


def _multi_worker_strategy(order: Execute, choice: Choice) -> Any:
    kind, count = choice.device, choice.replicas

    class Extended(collective_all_reduce_strategy.CollectiveAllReduceExtended):
        _enable_check_health = False

        def _initialize_local_devices(self, resolver: Any, worker: str) -> tuple[Any, str]:
            return tuple(f"{worker}/device:{kind}:{index}" for index in range(count)), kind

    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": order.peers}),
        task_type="worker",
        task_id=order.rank,
        rpc_layer="grpc",
    )
    # The scheduler watches the ranks. This service would kill a warm trainer whose peer left.
    eager.context().configure_coordination_service = lambda **options: None
    collective_all_reduce_strategy.CollectiveAllReduceExtended = Extended
    # Left to itself, it would sum on GPUs through the hosts' memory.
    implementation = tf.distribute.experimental.CommunicationImplementation[choice.collectives]
    options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    finally:
        collective_all_reduce_strategy.CollectiveAllReduceExtended = Extended.__base__


def _await_peers(order: Execute) -> None:
    """TensorFlow would wait for an unreachable peer for ever, and in silence."""
    deadline = time.monotonic() + order.spec.limits.start_seconds
    for rank, address in enumerate(peers.addresses(order)):
        while True:
            try:
                socket.create_connection(address, timeout=2).close()
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise peers.unreachable(order, rank, error) from None
                time.sleep(0.05)
