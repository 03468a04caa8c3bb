"""Choosing TensorFlow's strategy for a rank's devices."""

from dataclasses import dataclass
from typing import Literal

from nbcluster.protocol.spec import StrategyName


@dataclass(frozen=True)
class Choice:
    strategy: Literal["none", "mirrored", "multiworker"]
    device: Literal["CPU", "GPU"]
    # On this rank.
    replicas: int

    @property
    def collectives(self) -> Literal["NCCL", "RING"]:
        return "NCCL" if self.device == "GPU" else "RING"


def choose(asked: StrategyName, ranks: int, gpus: int, cpu_devices: int) -> Choice:
    device: Literal["CPU", "GPU"] = "GPU" if gpus else "CPU"
    if asked == "none":
        return Choice("none", device, 1)
    is_alone = ranks == 1 and asked != "multiworker"
    return Choice("mirrored" if is_alone else "multiworker", device, gpus or cpu_devices)
