"""Agreeing on small values. A back end provides the one sum that they are all made of."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np


class Gang:
    """A replica is one device's copy of the model; a rank has one or more."""

    def __init__(self, rank: int, ranks: int, devices: Sequence[str]) -> None:
        self.rank, self.ranks, self.devices = rank, ranks, list(devices)
        self.replicas = ranks * len(devices)
        # Whether the host only launches steps. Several logical CPUs stand in for GPUs.
        self.has_devices = len(devices) > 1 or "CPU" not in devices[0]
        self.own_replicas = range(rank * len(devices), (rank + 1) * len(devices))

    def sum_ranks(self, values: Any, purpose: str = "") -> np.ndarray:
        """The sum of an array over the ranks. Ranks with different purposes do not meet."""
        raise NotImplementedError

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

    def gather_objects(self, value: object, purpose: str) -> list[Any]:
        data = pickle.dumps(value, protocol=5)
        sizes = self.table([len(data)], purpose)[:, 0].astype(int)
        words = -(-int(sizes.max()) // 8)
        rows = np.zeros((self.ranks, words), np.int64)
        rows[self.rank].view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        return [pickle.loads(row.data) for row in self.sum_ranks(rows, purpose)]
