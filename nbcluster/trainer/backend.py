"""What a trainer needs of a framework. `tf/` and `torch/` each provide it."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

from nbcluster.protocol.orders import Execute
from nbcluster.protocol.spec import Framework
from nbcluster.trainer.checkpoint.saved_loops import Checkpoints
from nbcluster.trainer.checkpoint.snapshot import CheckpointState
from nbcluster.trainer.core.controls import Controls, Loop
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.reporting import Reporter

_PACKAGES: Mapping[Framework, str] = {
    "tensorflow": "tensorflow",
    "torch": "torch",
    "tpu": "tensorflow.tpu",
}


@dataclass
class Scene:
    """The parts of a running cell that no framework owns."""

    order: Execute
    outbox: Outbox
    reporter: Reporter
    controls: Controls
    checkpoints: Checkpoints


class Backend(Protocol):
    checkpoint_state: CheckpointState

    def join(self, order: Execute) -> None:
        """Meet the other ranks, unless this trainer already has."""

    def devices(self) -> list[str]: ...

    def broadcast(self, values: list[float]) -> list[float]:
        """Rank 0's argument, on every rank. A paused run waits in here for as long as it likes."""

    def cell(self, scene: Scene) -> AbstractContextManager[None]:
        """Forget earlier cells, seed the generators, and enter whatever the cell runs in."""

    def controlled_loop(self, epochs: int, state: Any) -> Loop: ...

    def rate_of(self, state: Any) -> float | None: ...

    def last_collective(self) -> tuple[int, int]:
        """How many this rank has entered, and the latest one's kind. Any thread may ask."""

    def tally(self) -> int | None:
        """Equal on all ranks if they can run another cell together; None if this one cannot."""

    def is_echo(self, error: BaseException) -> bool:
        """Whether a collective broke, which it does when another rank has gone."""


def load(framework: Framework) -> Backend:
    backend: Backend = import_module(f"nbcluster.trainer.backends.{_PACKAGES[framework]}").Backend()
    return backend
