"""Choosing this rank's device, and making the process group."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backends.torch.gang import Gang
from nbcluster.trainer.core import peers, port_filter
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.pytorch.rendezvous import PATIENCE, claim_device, open_store

_GLOO_THREADS = 2


def backend_for(has_gpu: bool) -> str:
    """Gloo too beside NCCL, which takes no tensor that is on the CPU."""
    return "cpu:gloo,cuda:nccl" if has_gpu else "gloo"


def environment(order: Execute) -> dict[str, str]:
    """What torchrun would set."""
    placement, (host, port) = order.placement, peers.addresses(order)[0]
    variables = {
        "RANK": placement.rank,
        "WORLD_SIZE": len(order.peers),
        "LOCAL_RANK": placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_ranks,
        "GROUP_RANK": placement.rank // placement.local_ranks,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in variables.items()}


def form_gang(order: Execute) -> Gang:
    """Once in a process's life."""
    rank, ranks = order.rank, len(order.peers)
    hosts = [host for host, _ in peers.addresses(order)]
    device = claim_device(order)
    _confine_gloo(hosts[rank], hosts)
    store = open_store(order)
    try:
        _require_equal_devices(store, rank, ranks, device.type)
    except dist.DistStoreError:
        absent = (other for other in range(ranks) if not store.check([f"device/{other}"]))
        raise peers.unreachable(order, next(absent, 0), "it never came to rank 0") from None
    store.set_timeout(PATIENCE)
    dist.init_process_group(
        backend_for(device.type == "cuda"),
        store=dist.PrefixStore("default", store),
        rank=rank,
        world_size=ranks,
        timeout=PATIENCE,
    )
    own = dist.ProcessGroupGloo(dist.PrefixStore("own", store), rank, ranks, timeout=PATIENCE)
    return Gang(rank, ranks, device, store, own)


def _require_equal_devices(store: Any, rank: int, ranks: int, kind: str) -> None:
    store.set(f"device/{rank}", kind)
    kinds = [value.decode() for value in store.multi_get([f"device/{r}" for r in range(ranks)])]
    if len(set(kinds)) > 1:
        raise ClusterError(
            f"Every rank needs the same kind of device, but they have {', '.join(kinds)}. "
            "`%cluster doctor` shows which workers can use their GPUs."
        )


def _confine_gloo(host: str, hosts: list[str]) -> None:
    """Each Gloo group would open a port of its own, at whatever the host's name resolves to.
    Here all share one, at the worker's address, which is fenced before any group waits on it."""
    before = set(port_filter.listeners().values())
    device = dist.ProcessGroupGloo.create_device(hostname=host)
    for port in set(port_filter.listeners().values()) - before:
        port_filter.admit_only(port, hosts)

    def _init(original: Any, group: Any, store: Any, rank: int, size: int, timeout: Any) -> None:
        options = timeout
        if isinstance(timeout, timedelta):
            options = dist.ProcessGroupGloo._Options()
            options._timeout, options._threads = timeout, _GLOO_THREADS
        options._devices = [device]
        original(group, store, rank, size, options)

    override(dist.ProcessGroupGloo, "__init__", _init)
