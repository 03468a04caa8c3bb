"""This rank's device, and the store through which a process group meets."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.core import peers, port_filter

# The scheduler watches the ranks, so a long wait is no fault. Milliseconds must fit in 31 bits.
PATIENCE = timedelta(days=24)


def claim_device(order: Execute) -> Any:
    """With this rank's part of the cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(peers.own_cores(order))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", order.placement.local_rank))
    return device


def open_store(order: Execute) -> Any:
    addresses = peers.addresses(order)
    host, port = addresses[0]
    descriptor = None
    if order.rank == 0:
        # By itself, the store would listen on every interface.
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        port_filter.guard(listener, [host for host, _ in addresses])
        # The worker holds the port for it.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        descriptor = listener.detach()
    try:
        return dist.TCPStore(
            host,
            port,
            is_master=order.rank == 0,
            timeout=timedelta(seconds=order.spec.limits.start_seconds),
            wait_for_workers=False,
            # A library that opens MASTER_PORT for itself then shares this server.
            multi_tenant=True,
            master_listen_fd=descriptor,
        )
    except dist.DistError as error:
        raise peers.unreachable(order, 0, str(error).partition("\n")[0]) from None
