"""What a trainer needs of a framework. Each package in `backends/` provides it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from nbcluster.protocol.orders import Execute
from nbcluster.protocol.spec import RunSpec
from nbcluster.trainer.checkpoint.saved_loops import Checkpoints
from nbcluster.trainer.checkpoint.snapshot import CheckpointState
from nbcluster.trainer.core.controls import Controls, Loop
from nbcluster.trainer.core.file_sharing import FileSharing, Sums
from nbcluster.trainer.core.outbox import Outbox
from nbcluster.trainer.core.reporting import Reporter


@dataclass
class Cell:
    """The parts of a running cell that no framework owns."""

    order: Execute
    outbox: Outbox
    reporter: Reporter
    controls: Controls
    checkpoints: Checkpoints
    files: FileSharing

    @property
    def spec(self) -> RunSpec:
        return self.order.spec


class Context:
    """Overrides are installed once, and outlive each cell. They find the current one here."""

    def __init__(self) -> None:
        self.running: Cell | None = None

    @property
    def cell(self) -> Cell:
        if self.running is None:
            raise RuntimeError("The %%cluster cell that started this has ended.")
        return self.running


class Gang(Sums, Protocol):
    def device_names(self) -> list[str]:
        """This rank's, such as GPU:0."""

    def broadcast(self, values: list[float]) -> list[float]:
        """Rank 0's argument, on every rank. A paused run waits in here for as long as it likes."""

    def last_collective(self) -> tuple[int, int]:
        """How many this rank has entered, and the latest one's kind. Any thread may ask."""

    def tally(self) -> int | None:
        """Equal on all ranks if they can run another cell together; None if this one cannot."""


class Backend(Protocol):
    """It is made in the fork server, so until `join` it may start no thread and use no device."""

    @property
    def context(self) -> Context: ...

    @property
    def checkpoint_state(self) -> CheckpointState | None:
        """None if its loops save none, so that a lost trainer starts the cell over."""

    def join(self, order: Execute) -> Gang:
        """Meet the other ranks, once in a trainer's life."""

    def scope(self, cell: Cell) -> AbstractContextManager[None]:
        """Forget earlier cells, seed the generators, and enter whatever the cell runs in."""

    def controlled_loop(self, epochs: int, state: Any) -> Loop:
        """For `nbcluster.epochs`."""

    def is_echo(self, error: BaseException) -> bool:
        """Whether a collective broke, which it does when another rank has gone."""
