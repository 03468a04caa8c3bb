"""Starting `jax.distributed` on this rank's devices, with its ports closed to outsiders."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax._src.lib import _jax
from jax.experimental import multihost_utils

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backends.jax import fusing, tpus
from nbcluster.trainer.backends.jax.lockstep import Gang
from nbcluster.trainer.core import peers, port_filter
from nbcluster.trainer.core.collective.all_reduce import AllReduce
from nbcluster.trainer.core.collective.connecting import connect
from nbcluster.trainer.core.overrides import override

# The scheduler watches the ranks, and a frozen machine may come back.
_HEARTBEAT_SECONDS = 24 * 86400


def form_gang(order: Execute) -> Gang:
    """Once in a process's life: JAX cannot change its peers or devices."""
    if order.spec.cpu_devices > 1:
        jax.config.update("jax_num_cpu_devices", order.spec.cpu_devices)
    os.environ.setdefault("PJRT_NPROC", str(peers.own_cores(order)))
    hosts = connect(order)
    tpus.claim(order)
    if hosts.ranks > 1:
        _initialize(order, hosts)
        fusing.install()
    # A script's own call would find it done.
    override(jax.distributed, "initialize", lambda original, *args, **kwargs: None)
    override(jax.distributed, "shutdown", lambda original: None)
    devices = jax.local_devices()
    tpus.require(order, devices[0].platform)
    if hosts.ranks > 1 and jax.process_count() != hosts.ranks:
        raise ClusterError(
            f"The run has {hosts.ranks} workers, but JAX's devices span {jax.process_count()}, as "
            "on TPUs that are not one slice. Give each run one of them with `-n 1`."
        )
    gang = Gang(hosts, [f"{each.platform.upper()}:{at}" for at, each in enumerate(devices)])
    gang.require_equal_devices()
    if gang.ranks > 1:
        # Gloo gives up on a first meeting after 30 s, by which a cell's ranks may well be apart.
        multihost_utils.process_allgather(np.zeros(1))
    return gang


def _initialize(order: Execute, hosts: AllReduce) -> None:
    addresses = [host for host, _ in peers.addresses(order)]
    own = addresses[order.rank]
    # gRPC would send even loopback traffic to a configured proxy, and hang.
    os.environ["no_grpc_proxy"] = ",".join(addresses)  # noqa: SIM112
    # Its warning of that is then no longer true, and SIGTERM is ours to handle.
    for option in ("jax_check_proxy_envs", "jax_enable_preemption_service"):
        with contextlib.suppress(AttributeError):
            jax.config.update(option, False)

    def fenced(original: Any, *args: Any, **kwargs: Any) -> Any:
        before = set(port_filter.listeners().values())
        server = original(*args, **kwargs)
        for port in set(port_filter.listeners().values()) - before:
            port_filter.admit_only(port, addresses)
        return server

    def gloo(original: Any, **options: Any) -> Any:
        with _starting_patient_threads():
            # By itself, it would listen at whatever the host's name resolves to.
            return fenced(original, **options, hostname=own)

    def client(original: Any, *args: Any, **options: Any) -> Any:
        # By itself, it would abort this trainer when rank 0's ends.
        calm = {"missed_heartbeat_callback": lambda *_: None, "shutdown_on_destruction": False}
        return original(*args, **options | calm)

    override(_jax, "make_gloo_tcp_collectives", gloo)
    override(_jax, "get_distributed_runtime_service", fenced)
    override(_jax, "get_distributed_runtime_client", client)
    with _free_port(own) as port:
        port = int(hosts.sum([0 if order.rank else port], "coordinator")[0])
        coordinator = f"{order.peers[0].rpartition(':')[0]}:{port}"
        jax.distributed.initialize(
            *(coordinator, hosts.ranks, hosts.rank),
            cluster_detection_method="deactivate",
            initialization_timeout=max(round(order.spec.limits.start_seconds), 1),
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=coordinator,
        )


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Where cores are short, Gloo's thread would push the sender off its core at each message, and
    then spin on the lock that the sender holds. One of this policy waits for its turn."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    # A sandbox may refuse.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextlib.contextmanager
def _free_port(host: str) -> Iterator[int]:
    """Held so that only a server of ours can take it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        yield holder.getsockname()[1]
