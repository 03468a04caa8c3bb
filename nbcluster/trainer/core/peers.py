"""Where the other ranks are, and what that leaves of this machine."""

import os

import psutil

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.orders import Execute

Address = tuple[str, int]


def addresses(order: Execute) -> list[Address]:
    parts = (peer.rpartition(":") for peer in order.peers)
    return [(host.strip("[]"), int(port)) for host, _, port in parts]


def own_cores(order: Execute) -> int:
    """Ranks on one machine share its cores, unless each is pinned to its own."""
    hosts = [host for host, _ in addresses(order)]
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    share = max(1, (psutil.cpu_count() or 1) // hosts.count(hosts[order.rank]))
    return min(allowed or share, share)


def unreachable(order: Execute, rank: int, reason: object) -> ClusterError:
    return ClusterError(
        f"Rank {rank} at {order.peers[rank]} could not be reached in "
        f"{order.spec.limits.start_seconds:g} s ({reason}). Workers must reach one another on "
        "any TCP port."
    )
