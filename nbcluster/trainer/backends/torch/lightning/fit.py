"""Lightning's `fit`, with the run's reports, controls and checkpoints.

A callback reports. None is called once a step's validation, or an epoch's schedulers, are done,
which is where a checkpoint is whole. So for that the loops' methods are overridden while they run.
"""

import contextlib
import copy
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from nbcluster.shipping.kinds.lightning import METRICS, load_progress
from nbcluster.trainer.backends.torch import parallel, rates, weighting
from nbcluster.trainer.backends.torch.batches import Share, sharing_of
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.lightning import logged
from nbcluster.trainer.backends.torch.steering import Steering, Training, by_class, containers_of
from nbcluster.trainer.core.overrides import overridden

_PREFIX = re.compile(r"^(train(ing)?|val(id|idation)?)[_/]")


def run(context: Context, library: Any, original: Any, loop: Any) -> None:
    trainer = loop.trainer
    is_tuning = any(type(each).__name__.endswith("Finder") for each in trainer.callbacks)
    if not context.running or is_tuning:
        original(loop)
        return
    context.gang.meet("Trainer.fit")
    with contextlib.ExitStack() as exits:
        callback = type("Reports", (_Fit, library.Callback), {})(context, library, trainer, exits)
        trainer.callbacks.append(callback)
        exits.callback(lambda: trainer.callbacks.remove(callback))
        original(loop)


class _Fit:
    def __init__(
        self, context: Context, library: Any, trainer: Any, exits: contextlib.ExitStack
    ) -> None:
        self._context, self._library, self._trainer, self._exits = context, library, trainer, exits
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._others = list(trainer.callbacks)
        self._share: Share | None = None
        self._losses: list[Any] = []
        self._has_validated = self._is_cut_short = False
        self._wrapped = parallel.trainable(trainer.strategy.model)
        # The epoch at which the loaders were last made anew, if a checkpoint says so.
        self._reloaded: float | None = None
        for owner, name, replacement in (
            (self._fit_loop, "on_run_start", self._begin),
            (self._fit_loop, "on_advance_end", self._end_epoch),
            (self._epoch_loop, "on_run_start", self._begin_epoch),
            (self._epoch_loop, "advance", self._advance),
            (self._epoch_loop, "on_advance_end", self._end_batch),
            (self._epoch_loop, "_should_check_val_fx", self._is_validation_due),
            (self._epoch_loop, "_get_monitor_value", self._monitored),
            (trainer.strategy, "training_step", self._step),
            (trainer.strategy, "backward", self._backward),
        ):
            exits.enter_context(overridden(owner, name, replacement))

    @property
    def _loaders(self) -> list[Any]:
        return list(self._fit_loop._combined_loader.flattened)

    @property
    def _steps_per_epoch(self) -> int | None:
        steps = self._trainer.num_training_batches / self._trainer.accumulate_grad_batches
        return math.ceil(steps) if math.isfinite(steps) else None

    def _begin(self, original: Any) -> None:
        original()
        trainer, module = self._trainer, self._trainer.lightning_module
        self._asked = trainer.max_epochs, trainer.max_steps
        self._asked_epochs = self._count_epochs()
        unsaved = (self._library.callbacks.ProgressBar, self._library.callbacks.ModelSummary)
        self._saved_callbacks = [each for each in self._others if not isinstance(each, unsaved)]
        metrics = [each for each in module.modules() if hasattr(each, "_defaults")]
        training = Training(
            model=module,
            wrapper=trainer.strategy.model,
            optimizers=list(trainer.optimizers),
            schedulers=[config.scheduler for config in trainer.lr_scheduler_configs],
            others=[
                by_class(self._saved_callbacks),
                trainer.datamodule,
                containers_of(module, *metrics),
            ],
            loaders=self._loaders,
            batch_size=getattr(self._loaders[0], "batch_size", None),
            accumulation=trainer.accumulate_grad_batches,
            first_epoch=trainer.current_epoch,
            epochs=self._asked_epochs or trainer.current_epoch + 1,
            by_steps=trainer.max_steps > 0 or self._asked_epochs == 1,
            on_new_total=self._set_total,
            save=self._save,
            load=self._load,
        )
        if len(self._loaders) > 1 and self._context.gang.ranks > 1:
            self._context.cell.outbox.notice(
                "With several training loaders, the ranks' losses are weighted by the longest. A "
                "short last batch of another makes the result differ from one process's."
            )
        self._steering = steering = Steering(self._context, training, self._exits)
        self._exits.callback(setattr, self._context, "width", self._context.width)
        sharing = sharing_of(self._loaders[0])
        self._context.width = sharing.width if sharing else None
        steering.begin()
        if steering.resumes_within:
            # Lightning is about to count this epoch's start again.
            for counts in (
                self._fit_loop.epoch_progress.total,
                self._fit_loop.epoch_progress.current,
            ):
                counts.ready, counts.started = counts.ready - 1, counts.started - 1
            if trainer.max_steps > 0:
                self._epoch_loop.max_steps = max(trainer.max_steps, trainer.global_step + 1)
        elif not steering.goes_on:
            self._stop()

    def _count_epochs(self) -> int | None:
        """None if only the run will tell."""
        trainer, steps = self._trainer, self._steps_per_epoch
        limits = [trainer.max_epochs] if trainer.max_epochs > 0 else []
        if trainer.max_steps > 0 and steps:
            limits.append(
                trainer.current_epoch + math.ceil((trainer.max_steps - trainer.global_step) / steps)
            )
        return min(limits, default=None)

    def _begin_epoch(self, original: Any, fetcher: Any) -> None:
        trainer, steering, steps = self._trainer, self._steering, self._steps_per_epoch
        original(fetcher)
        reloaded, self._reloaded = self._reloaded, None
        every = trainer.reload_dataloaders_every_n_epochs
        if reloaded is not None and trainer.current_epoch - reloaded < every:
            self._fit_loop._last_train_dl_reload_epoch = reloaded
        done = self._epoch_loop.batch_progress.current.ready // trainer.accumulate_grad_batches
        if trainer.max_steps > 0:
            before = trainer.global_step - (steering.steps if steering.resumes_within else done)
            steps = min(steps or trainer.max_steps, trainer.max_steps - before)
        # Lightning's own ckpt_path counts on from within an epoch, but reads it from the start.
        steering.begin_epoch(steps, self._loaders, done)
        steering.position.taken, self._is_cut_short = 0, False
        if steering.resumes_within:
            self._set_total(steering.loop.epochs)
            steering.wind(iter(fetcher), unwrap=lambda item: item[0])
            # Or it would take the next batch for the epoch's first, and reset what is logged.
            trainer._logger_connector._first_loop_iter = False
            fetcher.fetched = max(fetcher.fetched, self._epoch_loop.batch_progress.current.ready)
            has_ended = 0 < trainer.max_steps <= trainer.global_step
            if has_ended or steering.is_stopped or steering.loop.is_over:
                self._is_cut_short = True
                self._stop()

    def _advance(self, original: Any, fetcher: Any) -> None:
        position = self._steering.position

        def fetch(profile: Any) -> None:
            position.before_fetch()
            profile()

        with overridden(fetcher, "_start_profiler", fetch):
            original(fetcher)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        position = self._steering.position
        position.after_fetch(batch)
        found = [each for each in map(sharing_of, self._loaders) if each]
        sharing = max(found, key=lambda each: len(each.shares), default=None)
        shares = sharing.shares if sharing else []
        self._share = shares[position.taken - 1] if position.taken <= len(shares) else None
        self._steering.count_batch(self._share)

    def _step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        gang, results = self._context.gang, self._epoch_loop._results
        self._wrap_unfrozen()
        if not self._share or gang.ranks == 1:
            output = original(*args, **kwargs)
        else:
            logs = logged.StepLogs(gang, results, self._share)
            with overridden(results, "update_metrics", logs.hold):
                output = original(*args, **kwargs)
            loss = (
                _loss_in(output) if self._trainer.lightning_module.automatic_optimization else None
            )
            if (loss := logs.finish(loss)) is not None:
                output = {**output, "loss": loss} if isinstance(output, Mapping) else loss
        if (loss := _loss_in(output)) is not None:
            self._losses.append(loss.detach())
        return output

    def _wrap_unfrozen(self) -> None:
        """As by BackboneFinetuning. Or each rank would train those weights on its own rows."""
        strategy, context = self._trainer.strategy, self._context
        if not (trainable := parallel.trainable(strategy.model)) <= self._wrapped:
            strategy.model._remove_autograd_hooks()
            wrappers, strategy.model = context.wrappers, self._trainer.lightning_module
            strategy.configure_ddp()
            # A later pass wraps it again here, so a checkpoint need not warn of it.
            context.wrappers, self._wrapped = wrappers, trainable

    def _is_validation_due(self, original: Any, fetcher: Any) -> bool:
        is_due = bool(original(fetcher))
        if self._trainer._val_check_time_interval is None:
            return is_due
        return self._context.gang.any("the time for validation", [is_due])[0]

    def _monitored(self, original: Any, name: str) -> Any:
        """Rank 0's, so that a scheduler decides the same on all."""
        if (value := original(name)) is None:
            return None
        return self._context.gang.meet(f"a scheduler's {name}", [float(value)])[0]

    def _backward(self, original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        gang, is_manual = (
            self._context.gang,
            not self._trainer.lightning_module.automatic_optimization,
        )
        if is_manual and self._share and gang.ranks > 1 and loss.numel() == 1:
            loss = weighting.weigh(gang, loss, self._share)[0]
        return original(loss, *args, **kwargs)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._has_validated = True
        logs = _numbers(self._epoch_loop.val_loop._results, trainer.callback_metrics, "on_epoch")
        is_within = not self._epoch_loop._num_ready_batches_reached()
        self._steering.report_evaluation(
            logs, within_epoch=is_within or getattr(trainer, "val_check_interval", None) != 1.0
        )

    def _end_batch(self, original: Any, fetcher: Any) -> None:
        trainer, steering, loop = self._trainer, self._steering, self._epoch_loop
        is_step = not loop._should_accumulate()
        if is_step:
            logs = _numbers(loop._results, trainer.callback_metrics, "on_step")
            if self._losses:
                logs["loss"] = float(sum(self._losses)) / len(self._losses)
            steering.report_step(logs)
            self._losses = []
        # A callback may decide by the clock, or on rank 0 alone.
        (trainer.should_stop,) = steering.agree("the end of a step", [trainer.should_stop])
        self._has_validated = False
        original(fetcher)
        if self._has_validated:
            (trainer.should_stop,) = steering.agree("the end of validation", [trainer.should_stop])
        if loop._num_ready_batches_reached():
            return
        steering.loop.is_over = trainer.should_stop and self._fit_loop._can_stop_early
        if is_step:
            steering.between_steps(is_last=loop.done)
        self._is_cut_short = loop.done or steering.is_stopped
        if steering.is_stopped:
            self._stop()
            if not self._has_validated and loop._should_check_val_epoch():
                # As when a callback stops it. Those at the epoch's end may need the metrics.
                trainer.validating = True
                loop.val_loop.run()
                trainer.training = True

    def _end_epoch(self, original: Any) -> None:
        trainer, steering = self._trainer, self._steering
        original()
        (trainer.should_stop,) = steering.agree("the end of an epoch", [trainer.should_stop])
        if not steering.is_stopped and not self._is_cut_short:
            steering.loop.is_over = trainer.should_stop and self._fit_loop._can_stop_early
        has_steps_left = not 0 < trainer.max_steps <= trainer.global_step
        is_open = trainer.max_epochs < 0 or steering.loop.begun < trainer.max_epochs
        if has_steps_left and is_open and not self._is_cut_short:
            steering.loop.epochs = max(steering.loop.epochs, steering.loop.begun + 1)
        logs = _numbers(self._epoch_loop._results, trainer.callback_metrics, "on_epoch")
        steering.end_epoch(logs, is_whole=not self._is_cut_short)
        if steering.is_stopped:
            self._stop()

    def _stop(self) -> None:
        self._trainer.should_stop = True
        self._fit_loop.min_epochs, self._epoch_loop.min_steps = 0, None

    def _set_total(self, epochs: int) -> None:
        is_asked = epochs == self._asked_epochs or (self._asked_epochs is None and self._is_waiting)
        self._fit_loop.max_epochs, self._epoch_loop.max_steps = (
            self._asked if is_asked else (epochs, -1)
        )
        if not is_asked and self._trainer.lr_scheduler_configs:
            self._context.cell.outbox.notice(rates.KEEPS_ITS_LENGTH)

    @property
    def _is_waiting(self) -> bool:
        return self._context.cell.controls.is_catching_up

    def _save(self) -> dict[str, Any]:
        trainer, connector = self._trainer, self._trainer._logger_connector
        for logger in trainer.loggers:
            logger.save()
        saved = {
            "progress": self._fit_loop.state_dict(),
            "limits": (self._asked, (trainer.max_epochs, trainer.max_steps)),
            "callbacks": {each.state_key: each.state_dict() for each in self._saved_callbacks},
            "precision": trainer.precision_plugin.state_dict(),
            "data": trainer.datamodule.state_dict() if trainer.datamodule else None,
            "metrics": {name: dict(getattr(connector, name)) for name in METRICS},
            "logged": logged.save(self._epoch_loop._results),
            "accumulation": trainer.accumulate_grad_batches,
            "reloaded": self._fit_loop._last_train_dl_reload_epoch,
        }
        # Another rank, with another device, may take this one's part.
        return dict(tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), saved))

    def _load(self, saved: dict[str, Any]) -> None:
        trainer, saved = self._trainer, copy.deepcopy(saved)
        load_progress(self._fit_loop, saved["progress"])
        self._reloaded = saved["reloaded"]
        # The cell's own ckpt_path lies further back, and is no longer being resumed.
        for loop in (self._fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            loop.on_iteration_done()
        if saved["limits"][0] == self._asked:
            self._fit_loop.max_epochs, self._epoch_loop.max_steps = saved["limits"][1]
        for callback in self._saved_callbacks:
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        if saved["precision"]:
            trainer.precision_plugin.load_state_dict(saved["precision"])
        if saved["data"]:
            trainer.datamodule.load_state_dict(saved["data"])
        for name, values in saved["metrics"].items():
            setattr(trainer._logger_connector, name, values)
        logged.load(self._epoch_loop._results, saved["logged"], trainer)
        trainer.accumulate_grad_batches = saved["accumulation"]


def _loss_in(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None


def _numbers(results: Any, metrics: Mapping[str, Any], level: str) -> dict[str, float]:
    """The latest values of what a loop logs by step or by epoch, under the panel's names."""
    found = {}
    for each in results.values():
        if getattr(each.meta, level):
            name, key = results._forked_name(each, level == "on_step")
            if torch.is_tensor(value := metrics.get(key)) and value.numel() == 1:  # type: ignore[union-attr]
                found[_PREFIX.sub("", name)] = float(value)  # type: ignore[arg-type]
    return found
