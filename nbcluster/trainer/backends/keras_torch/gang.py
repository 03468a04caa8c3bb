"""The ranks, each with one device, and the sum of tensors over them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.core import gang
from nbcluster.trainer.core.collective.all_reduce import AllReduce
from nbcluster.trainer.core.collective.connecting import connect
from nbcluster.trainer.pytorch.rendezvous import PATIENCE, claim_device, open_store


class Gang(gang.Gang):
    def __init__(self, hosts: AllReduce, device: Any) -> None:
        super().__init__(hosts, [f"GPU:{device.index}" if device.type == "cuda" else "CPU:0"])
        self.device = device
        # The process group that sums on the devices. Without one, the hosts do.
        self.group: Any = None
        self._scratch: dict[Any, Any] = {}

    def enter_thread(self) -> None:
        """Keras's default device is "cuda", which in a new thread means GPU 0."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def buffer(self, parts: Sequence[Any], dtype: Any) -> Any:
        """Room for them end to end, until the next call. New memory would cost its page faults."""
        size, scratch = sum(part.numel() for part in parts), self._scratch.get(dtype)
        if scratch is None or len(scratch) < size:
            scratch = torch.empty(size, dtype=dtype, device=self.device)
            # A group sums in place, so its buffers are still in use after the next call.
            self._scratch[dtype] = None if self.group else scratch
        return scratch[:size]

    def sum(self, buffer: Any, purpose: str) -> Any:
        if self.group is None:
            return torch.from_numpy(self.sum_ranks(buffer.numpy(), purpose))
        # NCCL would hang on buffers of different lengths, where the hosts say so.
        self.any(False, f"{purpose} {len(buffer)} {buffer.dtype}")
        self.group.allreduce([buffer]).wait()
        return buffer


def form_gang(order: Execute) -> Gang:
    formed = Gang(connect(order), claim_device(order))
    formed.require_equal_devices()
    if formed.has_devices and formed.ranks > 1:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = PATIENCE
        store = open_store(order)
        store.set_timeout(PATIENCE)
        formed.group = dist.ProcessGroupNCCL(store, formed.rank, formed.ranks, options)
    return formed
