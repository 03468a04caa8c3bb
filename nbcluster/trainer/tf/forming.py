"""Starting TensorFlow on this rank's devices, and meeting the other ranks."""

import os
import socket
import time
from typing import Any

import psutil
import tensorflow as tf
from tensorflow.python.distribute import collective_all_reduce_strategy
from tensorflow.python.eager import context as eager

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import Execute
from nbcluster.trainer import fence
from nbcluster.trainer.tf.gang import Gang
from nbcluster.trainer.tf.strategy import adopt


def form_gang(order: Execute) -> Gang:
    """Once in a process's life: TensorFlow cannot change its peers or devices."""
    spec = order.spec
    addresses = [_host_and_port(peer) for peer in order.peers]
    host, port = addresses[order.rank]
    _configure_devices(spec.cpu_devices, neighbours=[h for h, _ in addresses].count(host))
    kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    if spec.strategy == "none":
        return Gang(0, 1, [tf.config.list_logical_devices(kind)[0].name])

    if len(addresses) == 1 and spec.strategy != "multiworker":
        devices = [device.name for device in tf.config.list_logical_devices(kind)]
        strategy = tf.distribute.MirroredStrategy(devices)
    else:
        # gRPC would send even loopback traffic to a configured proxy, and hang.
        os.environ["no_grpc_proxy"] = ",".join(h for h, _ in addresses)  # noqa: SIM112
        count = len(tf.config.get_visible_devices("GPU")) or spec.cpu_devices
        strategy = _multi_worker_strategy(order, kind, count)
        fence.admit_only(port, [h for h, _ in addresses])
        _await_peers(addresses, spec.limits.start_seconds)
    gang = Gang(order.rank, len(addresses), strategy.extended.worker_devices)
    adopt(strategy, gang)
    counts = gang.table([len(gang.devices), kind == "GPU"], "devices")
    if (counts != counts[0]).any():
        found = ", ".join(f"{n:.0f} {'GPU' if is_gpu else 'CPU'}" for n, is_gpu in counts)
        raise ClusterError(
            f"Every rank needs the same devices, but they have {found}. Set "
            "CUDA_VISIBLE_DEVICES on the workers to even them out."
        )
    return gang


def _host_and_port(peer: str) -> tuple[str, int]:
    host, _, port = peer.rpartition(":")
    return host.strip("[]"), int(port)


def _configure_devices(cpu_devices: int, neighbours: int) -> None:
    if cpu_devices > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        layout = [tf.config.LogicalDeviceConfiguration()] * cpu_devices
        tf.config.set_logical_device_configuration(cpu, layout)
    # Ranks on one machine share its cores, unless each is pinned to its own.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    share = max(1, (psutil.cpu_count() or 1) // neighbours)
    cores = min(allowed or share, share)
    if "TF_NUM_INTRAOP_THREADS" not in os.environ:
        tf.config.threading.set_intra_op_parallelism_threads(cores)


def _multi_worker_strategy(order: Execute, kind: str, count: int) -> Any:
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
    try:
        return tf.distribute.MultiWorkerMirroredStrategy(resolver)
    finally:
        collective_all_reduce_strategy.CollectiveAllReduceExtended = Extended.__base__


def _await_peers(addresses: list[tuple[str, int]], seconds: float) -> None:
    """TensorFlow would wait for an unreachable peer for ever, and in silence."""
    deadline = time.monotonic() + seconds
    for rank, address in enumerate(addresses):
        while True:
            try:
                socket.create_connection(address, timeout=2).close()
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"Rank {rank} at {address[0]}:{address[1]} could not be reached in "
                        f"{seconds:g} s ({error}). Workers must reach one another on any TCP port."
                    ) from None
                time.sleep(0.05)
