"""`--strategy tpu`: stock Keras under a stock TPUStrategy, on one worker.

The overrides were written for CPUs and GPUs. Here a callback does the reports and controls.
"""

import contextlib
import inspect
import socket
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.events import Refused
from nbcluster.protocol.orders import Execute
from nbcluster.shipping.kinds import hooks
from nbcluster.trainer.backend import Cell, Context
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.core.collective.all_reduce import AllReduce
from nbcluster.trainer.core.controls import Loop
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.core.seeds import seed_python
from nbcluster.trainer.keras.defaults import Defaults
from nbcluster.trainer.keras.rates import controlled_loop


class Backend:
    checkpoint_state = None
    controlled_loop = staticmethod(controlled_loop)

    def __init__(self) -> None:
        hooks.install()
        self.context, self._defaults = Context(), Defaults()
        override(keras.Model, "fit", self._fit)

    def join(self, order: Execute) -> Gang:
        self._strategy = _local_strategy()
        # The TPU's cores work as one, with no collective of ours.
        return Gang(AllReduce(), self._strategy.extended.worker_devices)

    def is_echo(self, error: BaseException) -> bool:
        return False

    @contextlib.contextmanager
    def scope(self, cell: Cell) -> Iterator[None]:
        self._defaults.restore()
        keras.utils.set_random_seed(cell.spec.seed)
        seed_python(cell.spec.seed)
        with self._strategy.scope():
            yield

    def _fit(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        cell = self.context.cell
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        # As if it had been compiled here. Keras then builds its optimizer outside the step.
        given["self"]._distribute_strategy = tf.distribute.get_strategy()
        others = keras.tree.flatten(given["callbacks"] or [])
        loop = controlled_loop(given["epochs"], given["self"], others)
        loop.begun = given["initial_epoch"]
        if cell.controls.stopped:
            given["epochs"] = loop.begun
        given["callbacks"] = [*others, _Report(cell, loop)]
        with cell.controls.within(loop):
            return original(*call.args, **call.kwargs)


def _local_strategy() -> Any:
    if not tf.config.list_physical_devices("TPU"):
        raise ClusterError(
            f"--strategy tpu needs a TPU, but TensorFlow finds none on {socket.gethostname()}. Run "
            "the worker on a TPU VM that has tensorflow-tpu and no other process on its TPU, or "
            "leave out --strategy. `%cluster doctor` shows each worker's devices."
        )
    # Under any other name, the resolver asks Google Cloud where the TPU is.
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


class _Report(keras.callbacks.Callback):
    """It has no hook for a batch, which would make the host wait for the TPU at every step."""

    def __init__(self, cell: Cell, loop: Loop) -> None:
        super().__init__()
        self._cell, self._loop, self._most = cell, loop, loop.epochs

    def on_train_begin(self, logs: Any = None) -> None:
        self._cell.reporter.begin_loop()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loop.begun = epoch + 1
        self._cell.reporter.begin_epoch(epoch, self._loop.epochs, None, self._loop.learning_rate())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        cell, loop = self._cell, self._loop
        cell.reporter.end_epoch(logs or {})
        cell.controls.end_epoch(loop)
        if loop.epochs > self._most:
            loop.epochs = self._most
            cell.reporter.set_epochs(self._most)
            cell.outbox.add(Refused(f"On a TPU, fit cannot go past its {self._most} epochs."))
        if cell.controls.stopped or loop.begun >= loop.epochs:
            self.model.stop_training = True
