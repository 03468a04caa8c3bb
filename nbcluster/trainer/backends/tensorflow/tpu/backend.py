"""A TPU serves one process, and loading TensorFlow may claim it. So a spare trainer loads none."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from nbcluster.protocol.orders import Execute
from nbcluster.trainer.backend import Scene
from nbcluster.trainer.core.controls import Loop


class Backend:
    # Its loops save no checkpoints, so a lost trainer starts the cell over.
    checkpoint_state: Any = None

    def __init__(self) -> None:
        self._strategy: Any = None
        self._loops: Any = None

    def join(self, order: Execute) -> None:
        if self._strategy is None:
            self._strategy = import_module(
                "nbcluster.trainer.backends.tensorflow.tpu.rendezvous"
            ).local_strategy()
            self._loops = import_module("nbcluster.trainer.backends.tensorflow.tpu.loops")

    def devices(self) -> list[str]:
        return [name.rpartition("device:")[2] for name in self._strategy.extended.worker_devices]

    def broadcast(self, values: list[float]) -> list[float]:
        return values

    def controlled_loop(self, epochs: int, state: Any) -> Loop:
        loop: Loop = self._loops.controlled_loop(epochs, state)
        return loop

    def rate_of(self, state: Any) -> float | None:
        rate: float | None = self._loops.rate_of(state)
        return rate

    def is_echo(self, error: BaseException) -> bool:
        return False

    def last_collective(self) -> tuple[int, int]:
        return 0, 0

    def tally(self) -> int | None:
        return None if self._strategy is None else 0

    @contextlib.contextmanager
    def cell(self, scene: Scene) -> Iterator[None]:
        with self._loops.reporting(scene), self._strategy.scope():
            yield
