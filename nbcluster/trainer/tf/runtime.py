"""TensorFlow in a trainer: joining a gang once, and setting the scene for each cell."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from nbcluster import incell
from nbcluster.protocol.orders import Execute
from nbcluster.shipping import keras_kinds, tensorflow_kinds, writers
from nbcluster.trainer.channel import Inbox
from nbcluster.trainer.outbox import Outbox
from nbcluster.trainer.reporting import Reporter
from nbcluster.trainer.steering import Steering

# Importing these installs their overrides.
from nbcluster.trainer.tf import (  # noqa: F401
    fitting,
    losses,
    metrics,
    optimizers,
    own_loops,
    predicting,
    randomness,
    saving,
    stepper,
    strategy,
    summaries,
)
from nbcluster.trainer.tf.context import Cell, current
from nbcluster.trainer.tf.forming import form_gang
from nbcluster.trainer.tf.gang import Gang
from nbcluster.trainer.tf.rates import rate_of, steerable_loop


def is_collateral(error: BaseException) -> bool:
    """Whether a collective broke, which it does when another rank has gone."""
    is_tensorflows = isinstance(error, tf.errors.OpError)
    return is_tensorflows and "Collective ops is aborted" in str(error)


class Runtime:
    def __init__(self) -> None:
        writers.remember_folders()
        self._scratch = Path.cwd()
        self._gang: Gang | None = None
        self._defaults = {kinds: kinds.settings() for kinds in (tensorflow_kinds, keras_kinds)}
        self._registered = keras_kinds.registered_objects()
        self.stopped = False

    def join(self, order: Execute) -> None:
        self.stopped = False
        if self._gang is None:
            self._gang = form_gang(order)
            if self._gang.strategy:
                strategy.redirect_constructors()

    def last_collective(self) -> tuple[int, int]:
        assert self._gang is not None
        return self._gang.last_collective()

    def tally(self) -> int | None:
        if self._gang is None:
            return None
        return self.last_collective()[0] if self._gang.ranks > 1 else 0

    @contextlib.contextmanager
    def cell(self, order: Execute, inbox: Inbox, outbox: Outbox) -> Iterator[None]:
        gang, spec = self._gang, order.spec
        assert gang is not None
        self._forget_earlier_cells()
        randomness.seed_everything(spec.seed)
        reporter = Reporter(outbox, [device.rpartition("device:")[2] for device in gang.devices])
        steering = Steering(inbox, gang.broadcast, reporter, leads=gang.rank == 0, step=spec.step)
        current.cell = cell = Cell(spec, gang, outbox, reporter, steering)
        incell.membership = incell.Membership(
            order.rank, len(order.peers), lambda count, state: _own_epochs(cell, count, state)
        )
        scope = gang.strategy.scope() if gang.strategy else contextlib.nullcontext()
        try:
            with scope, summaries.streaming(outbox, self._scratch):
                yield
            steering.refuse_leftovers()
            reporter.advise(gang.ranks, spec.sync_every)
        finally:
            self.stopped = steering.stopped
            current.cell = None

    def _forget_earlier_cells(self) -> None:
        """The notebook owns the state, and sends what it has."""
        keras.utils.clear_session(free_memory=False)
        own_loops.forget_plans()
        for kinds, settings in self._defaults.items():
            kinds.apply_settings(settings)
        keras.saving.get_custom_objects().clear()
        keras.saving.get_custom_objects().update(self._registered)


def _own_epochs(cell: Cell, count: int, state: Any) -> Iterator[int]:
    loop = steerable_loop(count, state)
    cell.reporter.begin_loop()
    for epoch in cell.steering.epochs(loop):
        cell.reporter.begin_epoch(epoch, loop.epochs, None, rate_of(state))
        yield epoch
        cell.reporter.end_epoch({})
