"""The Trainer of transformers, with the run's reports, controls and checkpoints.

A callback reports, and has the ranks agree. Callbacks cannot add an epoch, weight a loss, or act
once a step has been logged and saved, so for that some methods are overridden while it trains.
"""

import contextlib
import dataclasses
import os
import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, get_scheduler

from nbcluster.protocol.errors import ClusterError
from nbcluster.shipping.kinds.torch import unwrapped
from nbcluster.trainer.backends.torch import parallel, rates, weighting
from nbcluster.trainer.backends.torch.batches import Share, sharing_of
from nbcluster.trainer.backends.torch.context import Context
from nbcluster.trainer.backends.torch.huggingface import losses, own_loaders, replicas
from nbcluster.trainer.backends.torch.steering import Steering, Training, by_class, containers_of
from nbcluster.trainer.core.overrides import overridden, override

_NEEDED = ("_run_epoch", "get_resumed_dataloader", "_get_num_items_in_batch")
_FLAGS = (
    *("should_training_stop", "should_epoch_stop"),
    *("should_save", "should_evaluate", "should_log"),
)
# Of the Trainer's state, what depends on the rank or on the cell's own arguments.
_NOT_RESTORED = (
    *("is_local_process_zero", "is_world_process_zero", "max_steps", "num_train_epochs"),
    *("logging_steps", "eval_steps", "save_steps", "train_batch_size"),
)
_NOT_CURVES = ("runtime", "_per_second", "preparation_time", "epoch", "total_flos", "train_loss")


def install(context: Context, module: ModuleType) -> None:
    stock = module.Trainer
    if all(hasattr(stock, name) for name in _NEEDED):
        override(stock, "_inner_training_loop", partial(_train, context))
        override(stock, "evaluation_loop", partial(losses.evaluation_loop, context))
    else:
        override(stock, "train", _refuse)


def _refuse(*_: Any, **__: Any) -> None:
    raise ClusterError(
        f"The Trainer of transformers {sys.modules['transformers'].__version__} cannot train on a "
        "cluster. Install one that can: %pip install 'transformers>=5.27,<6'"
    )


def _train(context: Context, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not context.running:
        return original(trainer, *args, **kwargs)
    if trainer.args.auto_find_batch_size and context.gang.ranks > 1:
        raise ClusterError(
            "auto_find_batch_size=True would let one rank start over while the others wait. Find "
            "the size with `%%cluster -n 1`, and give it as per_device_train_batch_size."
        )
    context.gang.meet("Trainer.train")
    replicas.drop_stale_wrapper(trainer)
    with contextlib.ExitStack() as exits:
        _Train(context, trainer, exits)
        return original(trainer, *args, **kwargs)


class _Train(TrainerCallback):
    """It is the last callback, to see what the others have decided."""

    def __init__(self, context: Context, trainer: Any, exits: contextlib.ExitStack) -> None:
        self._context, self._trainer, self._exits = context, trainer, exits
        # Of the batches that have been fetched and not yet trained on.
        self._shares: deque[Share | None] = deque()
        self._items: Any = None
        self._loss: Any = 0.0
        self._is_training = self._is_in_step = self._has_weighed = self._has_stepped = False
        self._is_log_due = False
        replacements: dict[str, Any] = {
            "get_train_dataloader": self._make_loader,
            "_run_epoch": self._run_epochs,
            "get_resumed_dataloader": self._skip_batches,
            "get_batch_samples": self._fetch,
            "training_step": self._step,
            "compute_loss": self._compute_loss,
            "_maybe_log_save_evaluate": self._log_save_evaluate,
            "log": self._log,
            "_evaluate": self._evaluate,
            "_save_rng_state": self._save_rng_state,
        }
        for name, replacement in replacements.items():
            exits.enter_context(overridden(trainer, name, replacement))
        exits.enter_context(overridden(trainer.callback_handler, "on_train_end", self._end))
        self._others = list(trainer.callback_handler.callbacks)
        trainer.add_callback(self)
        exits.callback(trainer.remove_callback, self)
        exits.callback(setattr, context, "is_in_trainer", context.is_in_trainer)
        exits.callback(setattr, context, "share", context.share)
        context.is_in_trainer = True

    def _make_loader(self, original: Any) -> Any:
        self._context.is_making_train_loader = True
        try:
            return own_loaders.for_training(self._context, self._trainer.accelerator, original())
        finally:
            self._context.is_making_train_loader = False

    def _training(self, given: dict[str, Any]) -> Training:
        trainer, loader = self._trainer, given["train_dataloader"]
        # Progress bars and loggers start anew.
        callbacks = [
            each
            for each in self._others
            if not isinstance(each, ProgressCallback | PrinterCallback)
            and not type(each).__module__.startswith(("transformers.integ", "transformers.utils"))
        ]
        # Most of the library's hold nothing but a tokenizer, which is slow to compare.
        collator = trainer.data_collator
        is_stock = type(collator).__module__.startswith("transformers.")
        return Training(
            model=unwrapped(trainer.model),
            wrapper=given["model"],
            optimizers=[rates.bare(trainer.optimizer)],
            schedulers=[rates.bare(trainer.lr_scheduler)],
            others=[
                trainer,
                trainer.optimizer,
                trainer.accelerator.scaler,
                trainer._tr_loss,
                by_class(callbacks),
                containers_of(trainer),
                None if is_stock and not hasattr(collator, "generator") else collator,
            ],
            loaders=[loader],
            batch_size=getattr(getattr(loader, "unprepared", loader), "batch_size", None)
            or trainer._train_batch_size,
            accumulation=trainer.args.gradient_accumulation_steps,
            first_epoch=given["epoch"],
            epochs=given["epoch"] + 1 if self._is_stream else self._asked[0],
            by_steps=trainer.args.max_steps > 0 or self._asked[0] == 1,
            on_new_total=self._set_total,
            save=lambda: dataclasses.asdict(trainer.state),
            load=self._load,
            why_total_is_fixed="the data has no length, so max_steps decides" * self._is_stream,
        )

    def _run_epochs(self, original: Any, **given: Any) -> None:
        """All of them, when the Trainer asks for the first."""
        trainer, state = self._trainer, self._trainer.state
        replicas.require_wrapper(self._context.gang, trainer, given["model"])
        self._wrapper = parallel.wrapper_in(given["model"])
        self._asked = state.num_train_epochs, state.max_steps
        self._is_stream = state.num_train_epochs == sys.maxsize
        self._steps_per_epoch = given["num_update_steps_per_epoch"]
        self._steering = steering = Steering(self._context, self._training(given), self._exits)
        self._is_training, is_first = True, True
        steering.begin()
        while steering.goes_on:
            if not is_first or steering.loop.begun != given["epoch"]:
                trainer.control.should_training_stop = False
                trainer.control = trainer.callback_handler.on_epoch_begin(
                    trainer.args, state, trainer.control
                )
            if steering.resumes_within:
                # The checkpoint has what was decided as this epoch really began.
                trainer.control.should_training_stop = trainer.control.should_epoch_stop = False
            self._agree_on_flags("the start of an epoch")
            is_first = False
            self._run_epoch(original, given)
        self._is_training, trainer.control.should_training_stop = False, True

    def _run_epoch(self, original: Any, given: dict[str, Any]) -> None:
        trainer, steering, args = self._trainer, self._steering, self._trainer.args
        accumulation, state = args.gradient_accumulation_steps, trainer.state
        # The Trainer's own resume_from_checkpoint may begin within an epoch.
        skips = given["resume_from_checkpoint"] and steering.loop.begun == given["epochs_trained"]
        done = given["steps_trained_in_current_epoch"] // accumulation if skips else 0
        before = state.global_step - (steering.steps if steering.resumes_within else done)
        steps = min(self._steps_per_epoch, state.max_steps - before)
        steering.begin_epoch(steps, [given["train_dataloader"]], done)
        own = {"epoch": (epoch := steering.loop.begun - 1)}
        ignores_skip = args.ignore_data_skip
        if steering.resumes_within:
            # As for a checkpoint of its own, though one with no files.
            own |= {"resume_from_checkpoint": os.devnull, "epochs_trained": epoch}  # type: ignore[dict-item]
            own["steps_trained_in_current_epoch"] = steering.steps * accumulation
            args.ignore_data_skip = False
        self._is_cut_short = False
        try:
            original(**given | own)
        finally:
            args.ignore_data_skip = ignores_skip
        self._note_callbacks_stop()
        has_steps_left = state.global_step < state.max_steps
        if self._is_stream and has_steps_left:
            steering.loop.epochs = steering.loop.begun + 1
        steering.end_epoch({}, is_whole=not self._is_cut_short)

    def _skip_batches(self, original: Any, loader: Any, count: int) -> Any:
        if self._steering.resumes_within:
            return loader
        self._steering.position.follow([loader := original(loader, count)])
        return loader

    def _fetch(self, original: Any, batches: Iterator[Any], count: int, device: Any) -> Any:
        trainer, steering, context = self._trainer, self._steering, self._context
        if steering.resumes_within:
            steering.wind(batches)
            has_ended = trainer.state.global_step >= trainer.state.max_steps
            if has_ended or steering.is_stopped or steering.loop.is_over:
                trainer.control.should_training_stop = self._is_cut_short = True
                return [], None
        is_shared = sharing_of(trainer.callback_handler.train_dataloader) is not None
        self._shares.clear()

        def counted() -> Iterator[Any]:
            while True:
                steering.position.before_fetch()
                if (batch := next(batches, None)) is None:
                    return
                steering.position.after_fetch(batch)
                self._shares.append(context.share if is_shared else None)
                yield batch

        self._weighs = is_shared and context.gang.ranks > 1
        if not self._weighs:
            return original(counted(), count, device)
        with losses.counting_own_labels(trainer):
            samples, self._items = original(counted(), count, device)
            shares = [share for share in self._shares if share]
            if self._items is not None and not all(share.rows for share in shares):
                self._items = losses.count_items(trainer, samples, shares, device)
        is_count = torch.is_tensor(self._items)
        return samples, self._items.clamp(min=1) if is_count else self._items

    def _step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._context.share = share = self._shares.popleft() if self._shares else None
        self._steering.count_batch(share)
        replicas.require_shared_gradients(self._context.gang, self._wrapper)
        self._is_in_step, self._has_weighed = self._weighs and share is not None, False
        try:
            with losses.counting_own_labels(self._trainer) if self._weighs else _NOTHING:
                loss = original(*args, **kwargs)
        finally:
            self._is_in_step = False
        if self._weighs and not self._has_weighed:
            raise ClusterError(
                f"{type(self._trainer).__name__}.training_step does not call compute_loss, so the "
                "ranks' losses cannot be weighted. Call it, or accept the mean of the ranks with "
                "accelerator_config={'even_batches': False} and dataloader_drop_last=True."
            )
        self._loss = self._loss + loss.detach()
        return loss

    def _compute_loss(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result, share = original(*args, **kwargs), self._context.share
        if not self._is_in_step or not share:
            return result
        loss, *rest = result if isinstance(result, tuple) else (result,)
        loss = weighting.weigh(self._context.gang, loss, share, items=self._items)[0]
        self._has_weighed = True
        return (loss, *rest) if isinstance(result, tuple) else loss

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._agree_on_flags("the end of an accumulated batch", control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steering.report_step({"loss": float(self._loss)})
        self._loss, self._has_stepped = 0.0, True
        self._agree("the end of a step", control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._agree("the end of an epoch", control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        numbers = {
            name: float(value)
            for name, value in (logs or {}).items()
            if isinstance(value, int | float) and not name.endswith(_NOT_CURVES) and name != "loss"
        }
        evaluated = {
            k.removeprefix("eval_"): v for k, v in numbers.items() if k.startswith("eval_")
        }
        if self._is_training and evaluated:
            self._steering.report_evaluation(evaluated, within_epoch=self._has_stepped)
        elif self._is_training:
            self._steering.report("train", numbers)

    def _agree(self, purpose: str, control: Any) -> None:
        """A callback may decide by the clock, or on rank 0 alone."""
        flags = self._steering.agree(purpose, [getattr(control, name) for name in _FLAGS])
        vars(control).update(zip(_FLAGS, flags, strict=True))

    def _agree_on_flags(self, purpose: str, control: Any = None) -> None:
        """Where none of the run's controls can be applied."""
        control = control or self._trainer.control
        flags = self._context.gang.any(purpose, [getattr(control, name) for name in _FLAGS])
        vars(control).update(zip(_FLAGS, flags, strict=True))

    def _log(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Other calls than the loop's own may be made on one rank."""
        is_due, self._is_log_due = self._is_log_due, False
        original(*args, **kwargs)
        if is_due:
            self._agree_on_flags("the end of logging")

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        metrics = original(*args, **kwargs)
        self._agree_on_flags("the end of an evaluation")
        return metrics

    def _end(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        replicas.share_best_model(self._context.gang, self._trainer)
        return original(*args, **kwargs)

    def _log_save_evaluate(self, original: Any, *args: Any, **kwargs: Any) -> None:
        trainer, steering = self._trainer, self._steering
        control, state = trainer.control, trainer.state
        has_events = control.should_log or control.should_evaluate or control.should_save
        is_new = state.global_step > trainer._globalstep_last_logged
        self._is_log_due = control.should_log and is_new
        original(*args, **kwargs)
        control, self._is_log_due = trainer.control, False
        if has_events:
            self._agree("the end of logging, evaluating and saving", control)
        has_stepped, self._has_stepped = self._has_stepped, False
        is_whole = steering.steps == self._steps_per_epoch and not self._is_stream
        if not has_stepped or is_whole or control.should_epoch_stop:
            return
        self._note_callbacks_stop()
        steering.between_steps(is_last=control.should_training_stop)
        has_ended = state.global_step >= state.max_steps or steering.loop.is_over
        control.should_training_stop = self._is_cut_short = has_ended or steering.is_stopped

    def _note_callbacks_stop(self) -> None:
        trainer, steering = self._trainer, self._steering
        is_early = trainer.state.global_step < trainer.state.max_steps and not steering.is_stopped
        steering.loop.is_over |= trainer.control.should_training_stop and is_early

    def _save_rng_state(self, original: Any, folder: str) -> None:
        """Each rank writes a file of its own, and only rank 0's folder comes back."""
        original(folder)
        if (gang := self._context.gang).ranks > 1:
            paths = [Path(folder, f"rng_state_{rank}.pth") for rank in range(gang.ranks)]
            contents: list[Any] = [None] * gang.ranks
            torch.distributed.all_gather_object(contents, paths[gang.rank].read_bytes())
            for path, data in zip(paths[1:], contents[1:], strict=True) if gang.rank == 0 else ():
                path.write_bytes(data)

    def _set_total(self, epochs: int) -> None:
        state = self._trainer.state
        if not self._is_stream:
            is_asked = epochs == self._asked[0]
            state.num_train_epochs = epochs
            state.max_steps = self._asked[1] if is_asked else epochs * self._steps_per_epoch
        self._fit_schedule()
        for callback in self._others:
            for name in ("training_bar", "training_tracker"):
                if (bar := getattr(callback, name, None)) is not None:
                    bar.total = state.max_steps

    def _fit_schedule(self) -> None:
        """From here on, the rate is as if the run had had this length from the start."""
        trainer, args, total = self._trainer, self._trainer.args, self._trainer.state.max_steps
        scheduler = rates.bare(trainer.lr_scheduler)
        if trainer._created_lr_scheduler and hasattr(scheduler, "lr_lambdas"):
            fitted = get_scheduler(
                args.lr_scheduler_type,
                optimizer=torch.optim.SGD([torch.zeros(1)], lr=scheduler.optimizer.defaults["lr"]),
                num_warmup_steps=args.get_warmup_steps(total),
                num_training_steps=total,
                scheduler_specific_kwargs=args.lr_scheduler_kwargs,
            )
            rates.replace_curve(scheduler, fitted.lr_lambdas[0])
        elif total != self._asked[1] and not trainer._created_lr_scheduler:
            self._context.cell.outbox.notice(rates.KEEPS_ITS_LENGTH)

    def _load(self, saved: dict[str, Any]) -> None:
        state = self._trainer.state
        vars(state).update({k: v for k, v in saved.items() if k not in _NOT_RESTORED})
        state.log_history = list(state.log_history)
        if getattr(collator := self._trainer.data_collator, "_generator_pid", None):
            # In another process it would seed its generator anew.
            collator._generator_pid = os.getpid()
        if saved["max_steps"] != state.max_steps:
            self._fit_schedule()


_NOTHING = contextlib.nullcontext()
