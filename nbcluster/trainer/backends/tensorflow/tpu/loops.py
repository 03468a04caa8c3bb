"""Reports and controls for loops on a TPU, through nothing but a Keras callback."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from nbcluster import incell
from nbcluster.protocol.events import Refused
from nbcluster.shipping.kinds import keras as keras_kinds
from nbcluster.shipping.kinds import tensorflow as tensorflow_kinds
from nbcluster.shipping.kinds import writers
from nbcluster.trainer.backend import Scene
from nbcluster.trainer.core.controls import Loop
from nbcluster.trainer.core.seeds import seed_python

_DEFAULTS = {kinds: kinds.settings() for kinds in (tensorflow_kinds, keras_kinds)}
_STOCK_FIT = keras.Model.fit


@contextlib.contextmanager
def reporting(scene: Scene) -> Iterator[None]:
    writers.remember_folders()
    keras.utils.clear_session(free_memory=False)
    for kinds, settings in _DEFAULTS.items():
        kinds.apply_settings(settings)
    keras.utils.set_random_seed(scene.order.spec.seed)
    seed_python(scene.order.spec.seed)
    incell.membership.epochs = functools.partial(_own_epochs, scene)

    @functools.wraps(_STOCK_FIT)
    def fit(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(_STOCK_FIT).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        # As if it had been compiled here. Keras then builds its optimizer outside the step.
        given["self"]._distribute_strategy = tf.distribute.get_strategy()
        others = keras.tree.flatten(given["callbacks"] or [])
        loop = controlled_loop(given["epochs"], getattr(given["self"], "optimizer", None), others)
        loop.begun = given["initial_epoch"]
        if scene.controls.stopped:
            given["epochs"] = loop.begun
        given["callbacks"] = [*others, _Report(scene, loop)]
        with scene.controls.within(loop):
            return _STOCK_FIT(*call.args, **call.kwargs)

    keras.Model.fit = fit
    try:
        yield
    finally:
        keras.Model.fit = _STOCK_FIT


def _optimizers(state: Any) -> list[Any]:
    found = (getattr(part, "optimizer", part) for part in keras.tree.flatten(state))
    return [getattr(o, "inner_optimizer", o) for o in found if isinstance(o, keras.Optimizer)]


def rate_of(state: Any) -> float | None:
    optimizers = _optimizers(state)
    return float(keras.ops.convert_to_numpy(optimizers[0].learning_rate)) if optimizers else None


def controlled_loop(epochs: int, state: Any, callbacks: Sequence[Any] = ()) -> Loop:
    optimizers, reason = _optimizers(state), None
    if not optimizers:
        reason = "the loop names no optimizer; pass it as nbcluster.epochs(n, state=[optimizer])"
    elif not all(isinstance(o._learning_rate, keras.Variable) for o in optimizers) or any(
        isinstance(callback, keras.callbacks.LearningRateScheduler) for callback in callbacks
    ):
        reason = "the optimizer follows a schedule"

    def set_rate(rate: float) -> None:
        for optimizer in optimizers:
            optimizer.learning_rate = rate

    return Loop(int(epochs), set_rate, reason)


def _own_epochs(scene: Scene, count: int, state: Any) -> Iterator[int]:
    loop = controlled_loop(count, state)
    scene.reporter.begin_loop()
    with scene.controls.within(loop):
        for epoch in scene.controls.epochs(loop):
            scene.reporter.begin_epoch(epoch, loop.epochs, None, rate_of(state))
            yield epoch
            scene.reporter.end_epoch({})


class _Report(keras.callbacks.Callback):
    """It has no hook for a batch, which would make the host wait for the TPU at every step."""

    def __init__(self, scene: Scene, loop: Loop) -> None:
        super().__init__()
        self._scene, self._loop, self._most = scene, loop, loop.epochs

    def on_train_begin(self, logs: Any = None) -> None:
        self._scene.reporter.begin_loop()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loop.begun = epoch + 1
        self._scene.reporter.begin_epoch(epoch, self._loop.epochs, None, rate_of(self.model))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scene, loop = self._scene, self._loop
        scene.reporter.end_epoch(logs or {})
        scene.controls.end_epoch(loop)
        if loop.epochs > self._most:
            loop.epochs = self._most
            scene.reporter.set_epochs(self._most)
            scene.outbox.add(Refused(f"On a TPU, fit cannot go past its {self._most} epochs."))
        if scene.controls.stopped or loop.begun >= loop.epochs:
            self.model.stop_training = True
