"""TensorFlow in a trainer: joining a gang once, and setting the scene for each cell."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from nbcluster.protocol.orders import Execute
from nbcluster.shipping.kinds import keras as keras_kinds
from nbcluster.shipping.kinds import tensorflow as tensorflow_kinds
from nbcluster.shipping.kinds import writers
from nbcluster.trainer.backend import Scene
from nbcluster.trainer.backends.tensorflow import (
    own_loops,
    randomness,
    strategy,
    summaries,
)
from nbcluster.trainer.backends.tensorflow.checkpoint_state import CheckpointState
from nbcluster.trainer.backends.tensorflow.context import Cell, current
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.rendezvous import form_gang
from nbcluster.trainer.core.controls import Loop

# Importing these installs their overrides.
from nbcluster.trainer.keras.rates import controlled_loop, rate_of

_BROKEN_COLLECTIVE = re.compile("Collective ops is aborted|WorkerService/|RecvBuf")


class Backend:
    def __init__(self) -> None:
        writers.remember_folders()
        self._scratch = Path.cwd()
        self._gang: Gang | None = None
        self._defaults = {kinds: kinds.settings() for kinds in (tensorflow_kinds, keras_kinds)}
        self._registered = keras_kinds.registered_objects()
        self.checkpoint_state = CheckpointState()

    def join(self, order: Execute) -> None:
        if self._gang is None:
            self._gang = form_gang(order)
            if self._gang.strategy:
                strategy.redirect_constructors()

    def devices(self) -> list[str]:
        assert self._gang is not None
        return [device.rpartition("device:")[2] for device in self._gang.devices]

    def broadcast(self, values: list[float]) -> list[float]:
        assert self._gang is not None
        return self._gang.broadcast(values)

    def controlled_loop(self, epochs: int, state: Any) -> Loop:
        return controlled_loop(epochs, state)

    def rate_of(self, state: Any) -> float | None:
        return rate_of(state)

    def is_echo(self, error: BaseException) -> bool:
        is_tensorflows = isinstance(error, tf.errors.OpError)
        return is_tensorflows and bool(_BROKEN_COLLECTIVE.search(str(error)))

    def last_collective(self) -> tuple[int, int]:
        assert self._gang is not None
        return self._gang.last_collective()

    def tally(self) -> int | None:
        if self._gang is None:
            return None
        return self.last_collective()[0] if self._gang.ranks > 1 else 0

    @contextlib.contextmanager
    def cell(self, scene: Scene) -> Iterator[None]:
        gang, spec = self._gang, scene.order.spec
        assert gang is not None
        self._forget_earlier_cells()
        randomness.seed_everything(spec.seed)
        current.cell = Cell(
            spec, gang, scene.outbox, scene.reporter, scene.controls, scene.checkpoints
        )
        scope = gang.strategy.scope() if gang.strategy else contextlib.nullcontext()
        try:
            with scope, summaries.streaming(scene.outbox, self._scratch):
                yield
        finally:
            current.cell = None

    def _forget_earlier_cells(self) -> None:
        """The notebook owns the state, and sends what it has."""
        keras.utils.clear_session(free_memory=False)
        own_loops.forget_plans()
        for kinds, settings in self._defaults.items():
            kinds.apply_settings(settings)
        keras.saving.get_custom_objects().clear()
        keras.saving.get_custom_objects().update(self._registered)
