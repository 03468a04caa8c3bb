"""`fit`: Keras's loop, with the run's reports, controls and checkpoints."""

import contextlib
import copy
import random
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from nbcluster.keras_compat import filter_traceback, iterations, max_epochs, step_for_callbacks
from nbcluster.protocol.errors import ClusterError
from nbcluster.protocol.spec import TAKE_STEP_FLAGS
from nbcluster.trainer.checkpoint.saved_loops import SavedLoop
from nbcluster.trainer.keras import replicas, resuming
from nbcluster.trainer.keras.arrays import split_off_validation
from nbcluster.trainer.keras.epoch_iterator import EpochIterator
from nbcluster.trainer.keras.evaluate import callback_list
from nbcluster.trainer.keras.executions import executions
from nbcluster.trainer.keras.local_steps import join_weights
from nbcluster.trainer.keras.rates import controlled_loop
from nbcluster.trainer.keras.seam import Seam
from nbcluster.trainer.keras.stepper import Stepper

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


@filter_traceback
def fit(seam: Seam, model: Any, given: SimpleNamespace) -> Any:
    model._assert_compile_called("fit")
    replicas.meet(seam, model, "fit")
    with contextlib.ExitStack() as exits:
        _Fit(seam, model, given, exits).run()
    if not model.history.history and seam.cell.controls.stopped:
        # Code that plots the history of a loop that never began should still run.
        model.history.history = defaultdict(list)
    return model.history


class _LastCallback(keras.callbacks.Callback):
    """It comes after the others, to see what they add to the logs."""

    logs: Any = None

    def on_train_batch_end(self, index: int, logs: Any = None) -> None:
        self.logs = logs or {}

    on_epoch_end = on_train_batch_end


class _Fit:
    def __init__(
        self, seam: Seam, model: Any, given: SimpleNamespace, exits: contextlib.ExitStack
    ) -> None:
        self._seam, self._cell, self._model = seam, seam.cell, model
        self._given, self._exits = given, exits
        self._state = resuming.FitState()
        self._has_control = False
        if (most := max_epochs()) and most < given.epochs:
            warnings.warn(f"Limiting epochs to {most}", stacklevel=1)
            given.epochs = most
        self._open_inputs()
        self._join_callbacks()
        # Until training begins, a loop that saves nothing.
        self._loop = controlled_loop(given.epochs, None)

    def _open_inputs(self) -> None:
        model, given = self._model, self._given
        model._eval_epoch_iterator = None
        data, self._validation = (given.x, given.y, given.sample_weight), given.validation_data
        if given.validation_split and self._validation is None:
            data, self._validation = split_off_validation(data, given.validation_split)
        if self._validation is not None:
            self._validation = keras.utils.unpack_x_y_sample_weight(self._validation)
        # It follows `keras.utils.set_random_seed`, and differs when a later `fit` goes on.
        steps = int(np.asarray(iterations(model.optimizer)))
        self._batches = EpochIterator(
            self._seam,
            *data,
            batch_size=given.batch_size,
            steps_per_epoch=given.steps_per_epoch,
            shuffle=given.shuffle,
            class_weight=given.class_weight,
            steps_per_execution=model.steps_per_execution,
            seed=hash((random.getstate()[1], steps)) % 2**63,
        )
        self._seam.build(model, self._batches.peek)
        self._batches.reset()

    def _join_callbacks(self) -> None:
        self._callbacks = callbacks = callback_list(
            self._model, self._given, self._batches, self._given.epochs, add_history=True
        )
        self._others, self._last = list(callbacks.callbacks), _LastCallback()
        callbacks.callbacks.append(self._last)
        self._exits.callback(callbacks.callbacks.remove, self._last)
        callbacks._async_train = callbacks._async_test = False
        callbacks.set_params(callbacks.params | {"epochs": int(self._given.epochs)})
        # Keras's own decide from the logs, which are the same on all ranks. Others might not.
        self._votes_each_step = any(map(_may_stop_mid_epoch, self._others))

    def run(self) -> None:
        model, callbacks = self._model, self._callbacks
        model.stop_training = False
        model.make_train_function()
        if not isinstance(stepper := model.train_function, Stepper):
            raise ClusterError(
                f"{type(model).__name__} replaces Keras's train function, so its batches "
                "cannot be shared out. Override `train_step` instead of `make_train_function`."
            )
        stepper.owner = self
        self._exits.callback(setattr, stepper, "owner", None)
        callbacks.on_train_begin()
        logs = None
        for epoch, saved in self._epochs(model._initial_epoch or self._given.initial_epoch):
            self._begin_epoch(epoch, saved)
            logs = self._train() | self._validate(epoch)
            self._end_epoch(epoch, logs)
            if model.stop_training:
                break
        if isinstance(model.optimizer, keras.Optimizer) and self._given.epochs > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        if getattr(model, "_eval_epoch_iterator", None) is not None:
            del model._eval_epoch_iterator
        # A `fit` that has skipped all of its epochs has no logs of its own.
        callbacks.on_train_end(logs=self._state.epoch_logs if logs is None else logs)

    def _epochs(self, first: int) -> Iterator[tuple[int, SavedLoop | None]]:
        """Each epoch to train, with the checkpoint that lies within it, if one does."""
        cell, model = self._cell, self._model
        self._loop = loop = controlled_loop(self._given.epochs, model, self._others)
        loop.begun, loop.on_new_total = first, self._set_total
        cell.reporter.begin_loop()
        spec = cell.spec
        is_even = not (spec.balance or spec.sync_every > 1 or model.run_eagerly)
        cell.reporter.set_can_balance(can_balance=is_even and spec.framework in TAKE_STEP_FLAGS)
        replicas.make_equal(self._seam, model.variables)
        state = [model, self._others, self._given.validation_data]
        saved = cell.checkpoints.begin(loop, state, model)
        self._exits.enter_context(cell.controls.within(loop))
        if saved:
            saved.describe = self._describe
        if saved and saved.resumes_at:
            self._wind_forward(saved)
            self._restore(saved)
            if saved.resumes_at.steps_done:
                yield loop.begun - 1, saved
                cell.controls.end_epoch(loop)
            else:
                saved.resume([batches.input for batches in self._wound])
            if saved.own_state.is_over:
                return
        yield from ((epoch, None) for epoch in cell.controls.epochs(loop))

    def _begin_epoch(self, epoch: int, saved: SavedLoop | None) -> None:
        self._model.reset_metrics()
        self._callbacks.on_epoch_begin(epoch)
        loop, steps = self._loop, self._callbacks.params.get("steps")
        self._cell.reporter.begin_epoch(epoch, loop.epochs, steps, loop.learning_rate())
        if saved:
            # Again, since the metrics are reset and the callbacks have begun the epoch anew.
            self._restore(saved)
            saved.resume([batches.input for batches in self._wound])
            self._cell.controls.exchange()

    def _train(self) -> dict[str, Any]:
        model, state, controls = self._model, self._state, self._cell.controls
        # A checkpoint after an epoch's last step leaves this pass none to take.
        logs = state.step_logs or {}
        callbacks, reporter = self._callbacks, self._cell.reporter
        self._seam.set_mode(model, training=True)
        for begin, end, logs, is_latest in executions(
            model.train_function,
            self._batches,
            callbacks.on_train_batch_begin,
            self._others,
            "train",
        ):
            callbacks.on_train_batch_end(step_for_callbacks(begin, end), logs)
            state.step, state.step_logs = end + 1, self._last.logs
            reporter.set_input_obstacle(self._batches.source.obstacle())
            reporter.end_batch(end, state.step_logs)
            if not is_latest:
                continue
            if self._votes_each_step:
                self._agree_on_stopping()
            if self._has_control:
                # Only now, so that a pause finds the step reported and its callbacks done.
                self._has_control = False
                controls.exchange(None if model.stop_training else self._loop)
            if controls.stopped:
                model.stop_training = True
            if model.stop_training:
                break
        self._settle()
        self._seam.set_mode(model, training=False)
        return dict(model._get_metrics_result_or_logs(logs))

    def wants_to_save(self) -> bool:
        return self._cell.controls.wants_to_save(self._loop)

    def note_control(self) -> None:
        self._has_control = True

    def after_local_step(self) -> None:
        self._state.local_steps += 1
        if self._state.local_steps % self._cell.spec.sync_every == 0:
            join_weights(self._seam, self._model, self._state)

    def _settle(self) -> None:
        """Before validation and the epoch's callbacks: make every replica's model the same."""
        model, is_local = self._model, self._cell.spec.sync_every > 1
        if is_local:
            join_weights(self._seam, self._model, self._state)
        replicas.average_moving_statistics(self._seam, model)
        if replicas.make_equal(self._seam, model.trainable_variables) and not is_local:
            self._cell.outbox.notice(
                f"The weights of {model.name} came to differ between ranks, and were reset to "
                "rank 0's. Something does not do the same on every rank: a callback, or a custom "
                "step that changes weights by noise or by a test of its own rows' loss."
            )

    def _validation_batches(self, epoch: int) -> EpochIterator | None:
        """None if the epoch has no validation. `evaluate` finds them on the model."""
        model, given = self._model, self._given
        if self._validation is None or not model._should_eval(epoch, given.validation_freq):
            return None
        batches: EpochIterator = getattr(model, "_eval_epoch_iterator", None) or EpochIterator(
            self._seam,
            *self._validation,
            batch_size=given.validation_batch_size or given.batch_size,
            steps_per_epoch=given.validation_steps,
            steps_per_execution=model.steps_per_execution,
        )
        model._eval_epoch_iterator = batches
        return batches

    def _validate(self, epoch: int) -> dict[str, Any]:
        if not self._validation_batches(epoch):
            return {}
        given, (x, y, sample_weight) = self._given, self._validation
        logs = self._model.evaluate(
            x=x,
            y=y,
            sample_weight=sample_weight,
            batch_size=given.validation_batch_size or given.batch_size,
            steps=given.validation_steps,
            callbacks=self._callbacks,
            return_dict=True,
            _use_cached_eval_dataset=True,
        )
        return {f"val_{name}": value for name, value in logs.items()}

    def _end_epoch(self, epoch: int, logs: dict[str, Any]) -> None:
        self._callbacks.on_epoch_end(epoch, logs)
        logs = dict(self._last.logs)
        self._state.step, self._state.epoch_logs = 0, dict(logs)
        if any(isinstance(other, keras.callbacks.TensorBoard) for other in self._others):
            logs.pop("learning_rate", None)
        self._cell.reporter.end_epoch(logs)
        self._agree_on_stopping()
        if self._model.stop_training:
            # No further epoch will be asked for, which is when the others are saved.
            self._loop.is_over = True
            self._cell.controls.exchange(self._loop, at_epoch_end=True)

    def _agree_on_stopping(self) -> None:
        self._model.stop_training = self._seam.gang.any(self._model.stop_training, "stop")

    def _set_total(self, epochs: int) -> None:
        self._callbacks.params["epochs"] = epochs
        if self._callbacks._progbar:
            self._callbacks._progbar.epochs = epochs

    def _describe(self) -> tuple[int, resuming.FitState]:
        state = self._state
        state.place, state.tables = (
            self._batches.place(state.step),
            resuming.read_tables(self._others),
        )
        state.is_over = bool(self._model.stop_training)
        return state.step, state

    def _wind_forward(self, saved: SavedLoop) -> None:
        self._wound = resuming.wind_forward(
            saved,
            self._model,
            self._batches,
            lambda epoch: self._validation_batches(self._given.initial_epoch + epoch),
            time.monotonic() + self._cell.spec.limits.replay_seconds,
        )

    def _restore(self, saved: SavedLoop) -> None:
        if not saved.restore(
            spared={key for each in self._wound for key in each.source.own_objects()}
        ):
            raise saved.refusal("its models or optimizers have other variables")
        self._state = copy.copy(saved.own_state)
        resuming.write_tables(self._others, self._state.tables)


def _may_stop_mid_epoch(callback: Any) -> bool:
    hooks = (getattr(callback, hook) for hook in _BATCH_HOOKS)
    return not all(str(getattr(hook, "__module__", "")).startswith("keras.") for hook in hooks)
