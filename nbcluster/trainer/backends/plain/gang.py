"""The ranks of a run with no framework. Only controls and shared files pass between them."""

from typing import Any

import numpy as np

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.core.collective.all_reduce import AllReduce
from nbcluster.trainer.core.collective.connecting import connect


class Gang:
    def __init__(self, hosts: AllReduce) -> None:
        self._hosts = hosts

    def device_names(self) -> list[str]:
        return ["CPU:0"]

    def broadcast(self, values: list[float]) -> list[float]:
        own = np.zeros(len(values)) if self._hosts.rank else np.array(values, float)
        return list(self.sum_ranks(own, "controls").tolist())

    def sum_ranks(self, values: Any, purpose: str = "") -> np.ndarray:
        return self._hosts.sum(values, purpose)

    def last_collective(self) -> tuple[int, int]:
        return self._hosts.latest

    def tally(self) -> int | None:
        return self._hosts.latest[0]


def form_gang(order: Execute) -> Gang:
    return Gang(connect(order))
