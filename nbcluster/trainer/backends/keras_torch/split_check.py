"""Running the split check's trials in PyTorch."""

import contextlib
import io
import warnings
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbcluster.trainer.backends.keras_torch.context import Context
from nbcluster.trainer.backends.keras_torch.coupling import (
    EXTREMES,
    CouplingWatch,
    memory_of,
    tensors_in,
)
from nbcluster.trainer.backends.keras_torch.held_still import HeldStill, place_of
from nbcluster.trainer.backends.keras_torch.side_effects import SideEffects
from nbcluster.trainer.backends.keras_torch.step import Step
from nbcluster.trainer.backends.keras_torch.tensors import as_tensors
from nbcluster.trainer.core.overrides import overridden
from nbcluster.trainer.host.batches import leaves_of, map_leaves
from nbcluster.trainer.keras import replicas
from nbcluster.trainer.keras.seam import Batch, Seam
from nbcluster.trainer.keras.splitting.plan import Plan, Share, Slot
from nbcluster.trainer.keras.splitting.verdict import (
    CANDIDATES,
    FailedTrialError,
    Findings,
    UnsplittableError,
    Verdict,
    failure,
    judge,
    sample_size,
    sketch,
)
from nbcluster.trainer.pytorch import parting

_OTHER_STEPS = "it takes other steps on part of a batch than on the whole"
_NOISE = "it adds noise to a gradient after `backward` (draw it with NumPy, alike on all ranks)"
_ENDED = -1


class Examiner:
    def __init__(self, context: Context, model: Any, run: Callable[[Step, Any], Any]) -> None:
        self._context, self._model, self._run = context, model, run
        # The slots that some check has come to, with finite values to compare.
        self.slots: set[Slot] = set()

    def shape(self, data: Any) -> Hashable:
        return tuple(tuple(leaf.shape[1:]) for leaf in leaves_of(data))

    def examine(self, batch: Batch, plan: Plan, *, is_later: bool) -> Verdict:
        context, model, gang = self._context, self._model, self._context.gang
        levelled = HeldStill()
        with levelled:
            replicas.average_moving_statistics(cast(Seam, context), model)
        try:
            effects = SideEffects(model, *parting.generators(gang.device))
            if effects.has_iterator and not plan.is_plain:
                return Verdict(plan, "it may draw from an iterator (give `fit` all of its data)")
            attempt = partial(self._attempt, batch, effects)
            return judge(gang, plan, attempt, model, is_later=is_later)
        finally:
            levelled.undo()

    def _attempt(
        self, batch: Batch, effects: SideEffects, plan: Plan, *, is_watched: bool
    ) -> Findings:
        trial = self._try(batch, effects, plan, {} if is_watched else None)
        if watch := trial.held.watch:
            self._refuse_branches(batch, effects, trial, watch)
            self.slots |= {s for s, x in trial.findings.values.items() if np.isfinite(x).all()}
        return trial.findings

    def _refuse_branches(
        self, batch: Batch, effects: SideEffects, reference: "_Trial", watch: CouplingWatch
    ) -> None:
        """Each rank would test its own rows' total, though on this batch they may all agree."""
        gang = self._context.gang
        for extreme in EXTREMES if gang.any(bool(watch.readings), "split check") else ():
            try:
                course = self._try(batch, effects, reference.plan, extreme).course()
            except UnsplittableError:
                # Such as an assertion about the loss.
                continue
            if gang.any(course != reference.course(), "split check"):
                lines = " or ".join(list(dict.fromkeys(watch.readings.values()))[:3])
                raise UnsplittableError(
                    f"it decides what to train by a total over the batch, at {lines} "
                    "(test a Keras metric's `result()` instead)"
                )

    def _try(
        self, batch: Batch, effects: SideEffects, plan: Plan, extreme: dict[type, Any] | None
    ) -> "_Trial":
        """It is watched, unless `extreme` is None."""
        context, gang = self._context, self._context.gang
        rows = sample_size(batch.total, gang.replicas)
        share = Share.of(gang.rank, gang.replicas, rows, whole=plan.whole)
        trial = _Trial(context, plan, share)
        raised: UnsplittableError | None = None
        try:
            data = as_tensors(batch.rows(share.start, share.start + share.rows))
            with contextlib.ExitStack() as exits:
                trial.hold_still(exits, effects)
                data = map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, data)
                if extreme is not None:
                    trial.held.watch = watch = CouplingWatch(data, rows, extreme)
                    context.on_backward = watch.pass_on
                self._run(trial, data)
            trial.note_changes(effects)
        except _ApartError:
            pass
        except UnsplittableError as error:
            raised = UnsplittableError(str(error))
        except Exception as error:
            raised = FailedTrialError(failure(error, self._model))
        finally:
            trial.held.undo()
            effects.undo()
        if not trial.is_apart:
            trial.meet(_ENDED)
        if first := next(filter(None, gang.gather_objects(raised, "split check")), None):
            raise first
        if trial.is_apart:
            raise UnsplittableError(_OTHER_STEPS)
        return trial


class _ApartError(BaseException):
    """Not an `Exception`, which Keras or the step itself might catch."""


class _Trial(Step):
    def __init__(self, context: Context, plan: Plan, share: Share) -> None:
        super().__init__(context.gang, plan, share, _Trial._observe)
        self._context, self.held, self.findings = context, HeldStill(), Findings()
        self.is_apart, self._applied = False, 0
        self._hidden: list[list[tuple[Any, Any]]] = []

    def hold_still(self, exits: contextlib.ExitStack, effects: SideEffects) -> None:
        context = self._context
        for name in ("check_is_running", "on_backward", "on_apply"):
            exits.callback(setattr, context, name, getattr(context, name))
        context.check_is_running, context.on_apply = True, self._note_applied
        for optimizer in effects.optimizers:
            exits.enter_context(overridden(optimizer, "step", partial(self._step, optimizer)))
        exits.enter_context(register_optimizer_step_pre_hook(partial(self._hide, effects)))
        exits.enter_context(register_optimizer_step_post_hook(self._reveal))
        exits.enter_context(contextlib.redirect_stdout(io.StringIO()))
        exits.enter_context(warnings.catch_warnings(action="ignore"))
        exits.enter_context(self.held)

    def course(self) -> Hashable:
        return self._applied, tuple(slot for slot in self.slots() if slot.kind == "backward")

    def meet(self, key: int) -> None:
        """A step may fail on one rank's rows alone, or take another branch there."""
        keys = self.gang.table([key], "split check")
        self.is_apart = bool((keys != keys[0]).any())

    def buffer(self, parts: Sequence[Any], dtype: Any) -> Any:
        room = torch.empty(sum(p.numel() for p in parts), dtype=dtype, device=self.gang.device)
        self.meet(zlib.crc32(f"{[tuple(part.shape) for part in parts]} {dtype}".encode()))
        if self.is_apart:
            raise _ApartError
        return room

    def add_up(self, buffer: Any) -> Any:
        """A sum is the same on every rank, whatever each has drawn."""
        self.held.noisy.discard(memory_of(total := super().add_up(buffer)))
        return total

    def flush(self) -> None:
        for metric, _ in self.metrics.values():
            self.findings.metric_variables |= {place_of(v._value) for v in metric.variables}
        super().flush()

    def note_changes(self, effects: SideEffects) -> None:
        self.findings.casts_to_half = self.held.casts_to_half
        written = [(at, effects.names.get(at, ""), *both) for at, *both in self.held.changes()]
        for key, name, *both in (*written, *effects.changes()):
            before, now = (torch.as_tensor(x).detach().cpu().double() for x in both)
            self.findings.changes[key] = str(name), _sketch(now - before)

    def _observe(self, slot: Slot, values: Sequence[Any]) -> None:
        if watch := self.held.watch:
            self.findings.couplings.setdefault(slot, set()).update(watch.behind(values))
        sketches = np.stack([_sketch(value) for value in values])
        terms = torch.from_numpy(np.stack([self.weighted(sketches, r) for r in CANDIDATES]))
        self.findings.values[slot] = self.sum_now([terms])[0].numpy().copy()

    def _step(self, optimizer: Any, original: Any, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        self._note_applied([p.grad for group in optimizer.param_groups for p in group["params"]])
        return loss

    def _hide(self, effects: SideEffects, optimizer: Any, *_: Any) -> None:
        """For an optimizer that `effects` did not lead to. A hook cannot skip its step, but can
        leave it no gradients."""
        if self._context.step is self:
            effects.follow(vars(optimizer))
            weights = [p for group in optimizer.param_groups for p in group["params"]]
            self._note_applied([weight.grad for weight in weights])
            self._hidden.append([(weight, weight.grad) for weight in weights])
            for weight in weights:
                weight.grad = None

    def _reveal(self, *_: Any) -> None:
        for weight, gradient in self._hidden.pop() if self._context.step is self else ():
            weight.grad = gradient

    def _note_applied(self, gradients: Sequence[Any]) -> None:
        """However the step has come by them, they must be the whole batch's on every rank."""
        self._applied += 1
        if not self.held.noisy.isdisjoint(map(memory_of, tensors_in(list(gradients)))):
            raise UnsplittableError(_NOISE)
        if sketches := [_sketch(gradient) for gradient in gradients if gradient is not None]:
            change = np.sum(sketches, 0)
            self.findings.changes["applied", self._applied] = "that an optimizer trains", change


def _sketch(value: Any) -> np.ndarray:
    value = torch.as_tensor(value.value if hasattr(value, "assign") else value).detach().to_dense()
    return sketch(
        (torch.view_as_real(value) if value.is_complex() else value).float().cpu().numpy()
    )
