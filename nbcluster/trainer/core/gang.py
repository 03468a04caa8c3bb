"""The ranks of a run, and agreeing on small values through their hosts."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.core.collective.all_reduce import AllReduce

_KINDS = ("CPU", "GPU", "TPU", "")


class Gang:
    """A replica is one device's copy of the model; a rank has one or more."""

    def __init__(self, hosts: AllReduce, devices: Sequence[str]) -> None:
        self._hosts, self.devices = hosts, list(devices)
        self.rank, self.ranks = rank, ranks = hosts.rank, hosts.ranks
        self.replicas = ranks * len(devices)
        # Whether the host only launches steps. Several logical CPUs stand in for GPUs.
        self.has_devices = len(devices) > 1 or "CPU" not in devices[0]
        self.own_replicas = range(rank * len(devices), (rank + 1) * len(devices))

    def sum_ranks(self, values: Any, purpose: str = "") -> np.ndarray:
        """The sum of an array over the ranks. Ranks with different purposes do not meet."""
        return self._hosts.sum(values, purpose)

    def enter_thread(self) -> None:
        """A thread calls this before it makes tensors."""

    def device_names(self) -> list[str]:
        return [device.rpartition("device:")[2] for device in self.devices]

    def last_collective(self) -> tuple[int, int]:
        return self._hosts.latest

    def tally(self) -> int | None:
        return self.last_collective()[0] if self.ranks > 1 else 0

    def broadcast(self, values: list[float]) -> list[float]:
        mine = np.array(values if self.rank == 0 else [0] * len(values), np.float64)
        return list(self.sum_ranks(mine, "broadcast").tolist())

    def any(self, flag: bool, purpose: str) -> bool:
        return bool(self.sum_ranks([float(flag)], purpose)[0])

    def table(self, row: Sequence[float], purpose: str) -> np.ndarray:
        """Every rank's row."""
        rows = np.zeros((self.ranks, len(row)), np.float64)
        rows[self.rank] = row
        return self.sum_ranks(rows, purpose)

    def require_equal_devices(self) -> None:
        kind = next(at for at, kind in enumerate(_KINDS) if kind in self.devices[0])
        counts = self.table([len(self.devices), kind], "devices").astype(int)
        if (counts != counts[0]).any():
            found = ", ".join(f"{count} {_KINDS[kind]}" for count, kind in counts)
            raise ClusterError(
                f"Every rank needs the same devices, but they have {found}. Set "
                "CUDA_VISIBLE_DEVICES on the workers to even them out."
            )

    def gather_objects(self, value: object, purpose: str) -> list[Any]:
        data = pickle.dumps(value, protocol=5)
        sizes = self.table([len(data)], purpose)[:, 0].astype(int)
        words = -(-int(sizes.max()) // 8)
        rows = np.zeros((self.ranks, words), np.int64)
        rows[self.rank].view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        return [pickle.loads(row.data) for row in self.sum_ranks(rows, purpose)]
