"""`fit` and `evaluate`: Keras's own loops, with the run's reports, controls and agreement."""

import builtins
import contextlib
import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.src.backend.tensorflow import trainer
from keras.src.backend.tensorflow.trainer import Trainer

from nbcluster.protocol.errors import ClusterError
from nbcluster.trainer.backends.tensorflow import variables
from nbcluster.trainer.backends.tensorflow.context import Cell, current, running_cell
from nbcluster.trainer.backends.tensorflow.patching import overrides
from nbcluster.trainer.backends.tensorflow.randomness import shuffle_seed
from nbcluster.trainer.backends.tensorflow.stepper import Stepper
from nbcluster.trainer.checkpoint.saved_loops import SavedLoop
from nbcluster.trainer.core.controls import Loop
from nbcluster.trainer.keras import resuming
from nbcluster.trainer.keras.epoch_iterator import Feed
from nbcluster.trainer.keras.rates import controlled_loop, rate_of

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def meet(cell: Cell, model: Any, method: str) -> None:
    """Ranks that come from different lines must not pair up, however alike their tensors."""
    frame, lines = sys._getframe(), []
    while frame.f_back:
        frame = frame.f_back
        if frame.f_code.co_filename == cell.spec.filename:
            lines.append(frame.f_lineno)
    cell.gang.any(False, f"{method} {lines}")
    # A hand-written loop leaves each replica with its own.
    variables.average(cell.gang, _moving_statistics(model))


class _OpenEnded(int):
    """The `epochs` that Keras's loop gets, so that the total can change while it runs."""

    fit: "_Fit"


def _range(*bounds: Any) -> Any:
    last = bounds[-1]
    return last.fit.epochs(bounds[0]) if isinstance(last, _OpenEnded) else builtins.range(*bounds)


trainer.range = _range


@overrides(Trainer, "fit")
def _fit(original: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    model = call.arguments["self"]
    model._assert_compile_called("fit")
    cell = running_cell()
    meet(cell, model, "fit")
    fit = _Fit(cell, model, dict(call.arguments))
    call.arguments["epochs"] = epochs = _OpenEnded(call.arguments["epochs"])
    epochs.fit = fit
    Feed.shuffle_seed = shuffle_seed(int(np.asarray(getattr(model.optimizer, "iterations", 0))))
    _starting.append(fit)
    try:
        history = original(*call.args, **call.kwargs)
    finally:
        fit.close()
    if not history.history and cell.controls.stopped:
        # Code that plots the history of a loop that never began should still run.
        history.history = defaultdict(list)
    return history


_starting: list["_Fit"] = []


@overrides(keras.callbacks.CallbackList, "on_train_begin")
def _begin_training(original: Any, callbacks: Any, logs: Any = None) -> None:
    """Keras has now built its list of callbacks. Ours goes last, to see what the others log."""
    if _starting:
        _starting.pop().join(callbacks)
    original(callbacks, logs)


@overrides(keras.callbacks.CallbackList, "on_train_end")
def _end_training(original: Any, callbacks: Any, logs: Any = None) -> None:
    """A `fit` that has skipped all of its epochs has no logs of its own."""
    fit = _running.get(id(callbacks.model))
    original(callbacks, fit.epoch_logs if fit and logs is None else logs)


class _Fit(keras.callbacks.Callback):
    def __init__(self, cell: Cell, model: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self.set_model(model)
        self._cell = cell
        self._total = arguments["epochs"]
        self._list: Any = None
        self._stepper: Any = None
        self._has_news = False
        self._steps_done = 0
        self._last_average: np.ndarray | None = None
        self._arguments = arguments
        self._wound: list[Feed] = []
        self._exits = contextlib.ExitStack()
        self._step = 0
        self.step_logs: Any = None
        self.epoch_logs: Any = None
        # Until the epoch in which its checkpoint lies has begun.
        self._resuming: SavedLoop | None = None

    def join(self, callbacks: Any) -> None:
        self._list = callbacks
        assert Feed.latest is not None
        self._feed, Feed.latest = Feed.latest, None
        self._others = list(callbacks.callbacks)
        callbacks.callbacks.append(self)
        callbacks._async_train = callbacks._async_test = False
        callbacks.set_params(callbacks.params | {"epochs": int(self._total)})
        # Keras's own decide from the logs, which are the same on all ranks. Others might not.
        self._votes_each_step = any(map(_may_stop_mid_epoch, self._others))
        self._has_tensorboard = any(
            isinstance(c, keras.callbacks.TensorBoard) for c in self._others
        )
        self._stepper = self.model.train_function
        if not isinstance(self._stepper, Stepper):
            raise ClusterError(
                f"{type(self.model).__name__} replaces Keras's train function, so its batches "
                "cannot be shared out. Override `train_step` instead of `make_train_function`."
            )
        self._stepper.on_news = self._note_news
        if self._cell.spec.sync_every > 1:
            self._stepper.after_step = self._count_local_step
        _running[id(self.model)] = self

    def close(self) -> None:
        self._exits.close()
        if self in _starting:
            _starting.remove(self)
        if self._list:
            self._list.callbacks.remove(self)
            _running.pop(id(self.model), None)
        if isinstance(self._stepper, Stepper):
            self._stepper.reset_hooks()

    def epochs(self, first: int) -> Iterator[int]:
        cell = self._cell
        self._loop: Loop = controlled_loop(self._total, self.model, self._others)
        self._loop.on_new_total = self._set_total
        loop = self._loop
        loop.begun = first
        cell.reporter.begin_loop()
        variables.make_equal(cell.gang, self.model.variables)
        state = [self.model, self._others, self._arguments["validation_data"]]
        saved = cell.checkpoints.begin(loop, state, self.model)
        self._exits.enter_context(cell.controls.within(loop))
        if saved:
            saved.describe = self._describe
            self._stepper.wants_to_save = lambda: cell.controls.wants_to_save(loop)
        if saved and saved.resumes_at:
            self._wound = resuming.wind_forward(cell, saved, self._feed, self._arguments)
            self._restore(saved)
            if saved.resumes_at.steps_done:
                self._resuming = saved
                yield loop.begun - 1
                cell.controls.end_epoch(loop)
            else:
                saved.resume([feed.source for feed in self._wound])
            if saved.own_state.is_over:
                return
        yield from cell.controls.epochs(loop)

    def _describe(self) -> tuple[int, resuming.FitState]:
        return self._step, resuming.FitState(
            self._feed.place(self._step),
            *(self.step_logs, self.epoch_logs, self._steps_done, self._last_average),
            bool(self.model.stop_training),
            resuming.read_tables(self._others),
        )

    def _restore(self, saved: SavedLoop) -> None:
        current.spared = set().union(*(feed.own_objects() for feed in self._wound))
        try:
            if not saved.restore():
                raise saved.refusal("its models or optimizers have other variables")
        finally:
            current.spared = ()
        own: resuming.FitState = saved.own_state
        self._step, self.step_logs, self.epoch_logs = own.place.steps, own.step_logs, own.epoch_logs
        self._steps_done, self._last_average = own.local_steps, own.last_average
        resuming.write_tables(self._others, own.tables)

    def _set_total(self, epochs: int) -> None:
        self._list.params["epochs"] = epochs
        if self._list._progbar:
            self._list._progbar.epochs = epochs

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        steps = self._list.params.get("steps")
        self._cell.reporter.begin_epoch(epoch, self._loop.epochs, steps, rate_of(self.model))
        if saved := self._resuming:
            # Again, since Keras has reset the metrics and the callbacks have begun the epoch anew.
            self._resuming = None
            self._restore(saved)
            saved.resume([feed.source for feed in self._wound])
            self._cell.controls.exchange()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._cell.reporter.end_batch(batch, logs or {})
        self._step, self.step_logs = batch + 1, logs
        if self._votes_each_step:
            self._agree_on_stopping()
        if self._has_news:
            # Only now, so that a pause finds the step reported and its callbacks done.
            self._has_news = False
            self._cell.controls.exchange(None if self.model.stop_training else self._loop)
        if self._cell.controls.stopped:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._step, self.epoch_logs = 0, dict(logs or {})
        logs = dict(self.epoch_logs)
        if self._has_tensorboard:
            logs.pop("learning_rate", None)
        self._cell.reporter.end_epoch(logs)
        self._agree_on_stopping()
        if self.model.stop_training:
            # Keras will not ask for another epoch, which is when the others are saved.
            self._cell.controls.exchange(self._loop, at_epoch_end=True)

    def _note_news(self) -> None:
        self._has_news = True

    def _agree_on_stopping(self) -> None:
        self.model.stop_training = self._cell.gang.any(self.model.stop_training, "stop")

    def settle(self) -> None:
        """Before validation and the epoch's callbacks: make every replica's model the same."""
        gang, model = self._cell.gang, self.model
        if gang.replicas == 1:
            return
        if self._cell.spec.sync_every > 1:
            self._average_weights()
        variables.average(gang, _moving_statistics(model))
        if (
            variables.make_equal(gang, model.trainable_variables)
            and self._cell.spec.sync_every == 1
        ):
            self._cell.outbox.notice(
                f"The weights of {model.name} came to differ between ranks, and were reset to "
                "rank 0's. Something outside the training step, such as a callback, does not do "
                "the same on every rank."
            )

    def _count_local_step(self) -> None:
        self._steps_done += 1
        if self._steps_done % self._cell.spec.sync_every == 0:
            self._average_weights()

    def _average_weights(self) -> None:
        gang, weights = self._cell.gang, self.model.trainable_variables
        if gang.replicas == 1 or not weights:
            return
        began, values = time.perf_counter(), variables.read(weights)
        if self._cell.spec.compress and self._last_average is not None:
            # Half precision would lose the weights, but not their change.
            change = ((values - self._last_average) / gang.ranks).astype(np.float16)
            values = self._last_average + gang.sum_ranks(change, "average")
        else:
            values = gang.sum_ranks(values, "average") / gang.ranks
        variables.write(weights, values)
        self._last_average = values
        self._cell.reporter.add_network_time(time.perf_counter() - began)


_running: dict[int, _Fit] = {}


def _may_stop_mid_epoch(callback: Any) -> bool:
    def is_the_users(hook: str) -> bool:
        return not str(getattr(getattr(callback, hook), "__module__", "")).startswith("keras.")

    return any(map(is_the_users, _BATCH_HOOKS))


def _moving_statistics(model: Any) -> list[Any]:
    layers = (x for x in model._flatten_layers() if isinstance(x, keras.layers.BatchNormalization))
    trained = (layer for layer in layers if layer.built and layer.trainable)
    return [v for layer in trained for v in (layer.moving_mean, layer.moving_variance)]


@overrides(Trainer, "_get_metrics_result_or_logs")
def _end_of_data(original: Any, model: Any, logs: Any) -> Any:
    """The one thing that Keras's `fit` calls between an epoch's last step and its validation."""
    fit = _running.get(id(model))
    if fit and sys._getframe(2).f_code.co_name == "fit":
        fit.settle()
        # A checkpoint after an epoch's last step leaves this pass none to take.
        logs = logs or fit.step_logs or {}
    return original(model, logs)


@overrides(Trainer, "evaluate")
def _evaluate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("_use_cached_eval_dataset"):
        meet(running_cell(), model, "evaluate")
    return original(model, *args, **kwargs)
