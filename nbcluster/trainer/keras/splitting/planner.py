"""A step function's plan: the first, from its first batch, and what later checks change in it."""

import time
from collections.abc import Hashable
from typing import Any, Protocol

from nbcluster.keras_compat import BACKEND
from nbcluster.trainer.keras import separability
from nbcluster.trainer.keras.rechecks import Rechecks
from nbcluster.trainer.keras.seam import Batch
from nbcluster.trainer.keras.splitting import coefficients
from nbcluster.trainer.keras.splitting.plan import Plan, Rule
from nbcluster.trainer.keras.splitting.verdict import Verdict
from nbcluster.trainer.keras.stepper import whole_batches


class Examiner(Protocol):
    def examine(self, batch: Batch, plan: Plan, *, is_later: bool) -> Verdict:
        """The split check, on some of the batch's rows."""

    def shape(self, data: Any) -> Hashable:
        """That of one sample."""


class Planner:
    def __init__(self, context: Any, model: Any, examiner: Examiner, *, trains: bool) -> None:
        """`context` has the gang, and the cell that is running."""
        self._context, self._replicas = context, context.gang.replicas
        self._model, self._examiner, self._trains = model, examiner, trains
        self.rechecks: Rechecks | None = None

    def first(self, batch: Batch, *, is_dense: bool = True) -> Plan:
        if self._replicas == 1:
            return Plan()
        if not batch.divisible:
            return self._whole(
                "the tensors of a batch differ in length (give each a row for each sample)"
            )
        began = time.perf_counter()
        if is_plain := is_dense and separability.splits_by_sample(self._model):
            verdict = Verdict(Plan(is_plain=True))
        elif batch.total < self._replicas:
            return self._whole(
                "its first batch has fewer samples than there are replicas "
                "(use a larger batch, or fewer workers)"
            )
        else:
            verdict = self._examine(batch, Plan(), is_later=False)
            verdict = self._with_raised_coefficients(batch, verdict)
        if verdict.cause:
            return self._whole(verdict.cause)
        # With --sync-every the replicas' weights differ, and so would all that a check compares.
        if verdict.plan.default is Rule.MEAN and self._context.cell.spec.sync_every == 1:
            self.rechecks = Rechecks()
            self._note_check(batch, None if is_plain else time.perf_counter() - began)
        return verdict.plan

    def _with_raised_coefficients(self, batch: Batch, verdict: Verdict) -> Verdict:
        if verdict.cause or verdict.plan.default is not Rule.MEAN:
            return verdict
        runs_python = BACKEND == "torch" or self._model.run_eagerly
        found = coefficients.find(self._model, runs_python=runs_python)
        # One rank alone may have a zero, such as its number.
        everyones = self._context.gang.gather_objects([c.name for c in found], "coefficients")
        found = [each for each in found if all(each.name in names for names in everyones)]
        # An index that is raised only makes the check fail, and must not keep the rest from theirs.
        for is_index in (False, True):
            if group := [each for each in found if each.may_be_an_index == is_index]:
                with coefficients.raised(group):
                    later = self._examine(batch, verdict.plan, is_later=False)
                if later.has_failed or later.plan.default is not Rule.MEAN:
                    continue
                if cause := later.cause or self._conflict(batch, verdict.plan, later.plan):
                    names = " or ".join(dict.fromkeys(f"`{each.name}`" for each in group))
                    return Verdict(verdict.plan, f"once {names} is raised, {cause}")
                verdict = later
        return verdict

    def _conflict(self, batch: Batch, now: Plan, later: Plan) -> str | None:
        """A large term may hide a small one that needs another rule."""
        if later == now or self._examine(batch, later, is_later=False).plan == later:
            return None
        return "it adds a sum over the batch to a mean (make both means)"

    def is_due(self, data: Any) -> bool:
        """Rank 0 decides for all."""
        rechecks = self.rechecks if self._context.gang.rank == 0 else None
        return bool(rechecks and rechecks.is_due(lambda: self._examiner.shape(data)))

    def again(self, batch: Batch, plan: Plan, since: int | None = None) -> Plan | None:
        """Another plan, if this one is wrong. The batch has just been trained on. `since` is the
        first that is in doubt, if an earlier check has left one so."""
        rechecks = self.rechecks
        if rechecks is None or batch.total < self._replicas or not batch.divisible:
            return None
        began, unchecked = time.perf_counter(), rechecks.checked_step + 1
        verdict = self._examine(batch, plan, is_later=True)
        self._note_check(batch, time.perf_counter() - began)
        if verdict.cause:
            self.rechecks = None
        # If it has failed, the code only cannot run in a check: it has run on parts of a batch.
        if verdict.has_failed or not (verdict.cause or verdict.plan != plan):
            return None
        self._context.cell.outbox.notice(
            f"A check of its batch {rechecks.steps} found that the "
            f"{'training' if self._trains else 'test'} step of {self._model.name} did not add up "
            "as on one machine. It is corrected from there on, but its batches from number "
            f"{min(since or unchecked, unchecked, rechecks.steps)} may have given another result. "
            "With `-n 1` they are exact."
        )
        return self._whole(verdict.cause) if verdict.cause else verdict.plan

    def _note_check(self, batch: Batch, seconds: float | None) -> None:
        assert self.rechecks is not None
        self.rechecks.note_check(self._examiner.shape(batch.rows(0, 1)), seconds)

    def _examine(self, batch: Batch, plan: Plan, *, is_later: bool) -> Verdict:
        verdict = self._examiner.examine(batch, plan, is_later=is_later)
        if verdict.inexact and not verdict.cause:
            self._context.cell.outbox.notice(
                f"The logged value {', '.join(verdict.inexact)} depends on several samples at "
                "once, so it is an average over the replicas and differs from one machine's. "
                "Training is not affected."
            )
        return verdict

    def _whole(self, cause: str) -> Plan:
        self._context.cell.outbox.notice(whole_batches(self._model, cause, trains=self._trains))
        return Plan(whole=True)
