"""TensorFlow in a trainer: its overrides, its gang, and the scope of each cell."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from nbcluster.protocol.orders import Execute
from nbcluster.shipping.kinds import hooks
from nbcluster.trainer.backend import Cell
from nbcluster.trainer.backends.tensorflow import (
    devices,
    losses,
    metrics,
    normalization,
    optimizers,
    padding,
    replica_step,
    split_check,
    strategy,
)
from nbcluster.trainer.backends.tensorflow.checkpoint_state import CheckpointState
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.own_loops import OwnLoops
from nbcluster.trainer.backends.tensorflow.randomness import Randomness
from nbcluster.trainer.backends.tensorflow.rendezvous import form_gang
from nbcluster.trainer.backends.tensorflow.seam import Seam
from nbcluster.trainer.core.collective.link import RankLostError
from nbcluster.trainer.keras.defaults import Defaults
from nbcluster.trainer.keras.rates import controlled_loop
from nbcluster.trainer.tf_io.summaries import Summaries

_BROKEN_COLLECTIVE = re.compile("Collective ops is aborted|WorkerService/|RecvBuf|RankLostError")


class Backend:
    controlled_loop = staticmethod(controlled_loop)

    def __init__(self) -> None:
        hooks.install()
        self.context = context = Seam()
        self._defaults, self._own_loops = Defaults(), OwnLoops(context)
        self._randomness, self._summaries = Randomness(context), Summaries()
        self.checkpoint_state = CheckpointState(context, self._randomness)
        for part in (context, self._randomness, self._summaries, strategy):
            part.install()
        for module in (
            devices,
            losses,
            metrics,
            normalization,
            optimizers,
            padding,
            replica_step,
            split_check,
        ):
            module.install(context)

    def join(self, order: Execute) -> Gang:
        self.context.gang = gang = form_gang(order)
        if gang.strategy:
            strategy.adopt(self.context, self._own_loops, self._randomness)
            gang.require_equal_devices()
        return gang

    def is_echo(self, error: BaseException) -> bool:
        is_tensorflows = isinstance(error, tf.errors.OpError)
        is_broken = is_tensorflows and bool(_BROKEN_COLLECTIVE.search(str(error)))
        return is_broken or isinstance(error, RankLostError)

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        self._defaults.restore()
        self._own_loops.forget()
        self._randomness.seed(cell.spec.seed)
        gang, scratch = self.context.gang, cell.checkpoints.workspace.scratch
        scope = gang.strategy.scope() if gang.strategy else contextlib.nullcontext()
        with scope, self._summaries.streaming(cell.outbox, scratch):
            yield
