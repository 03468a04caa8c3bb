"""Checking that a step splits by sample, and finding the rules under which it does.

The step runs eagerly on a few samples: once whole on every replica, which is what one process
computes, and then split. Randomness is held still, no gradient is applied, and every variable is
put back. Each value that a step combines is compared; a wrong rule is replaced and tried again.
"""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe

from nbcluster.trainer.backends.tensorflow import variables
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.plan import Plan, Rule, Slot
from nbcluster.trainer.backends.tensorflow.step import Observer, Step
from nbcluster.trainer.core.overrides import override_everywhere

# Runs the step on the sample under a plan, with an observer on each replica's Step.
Trial = Callable[[Plan, Observer], None]

_SKETCH = 61
_CANDIDATES = (Rule.MEAN, Rule.SUM, Rule.SCALED_MEAN)
_MOST_TRIALS = 8
_ONLY_LOGGED = ("metric", "log")


def sample_size(total: int, replicas: int) -> int:
    """Few rows, and unevenly shared, since even shares hide a wrong weighting."""
    rows = min(total, max(16, 4 * replicas))
    return rows - 1 if rows % replicas == 0 and rows > replicas else rows


@dataclass
class Verdict:
    plan: Plan
    # Why the step does not split, if it does not.
    cause: str | None = None
    # Logged values that no rule reproduces. They do not affect training.
    inexact: list[str] = field(default_factory=list)


@dataclass
class _Findings:
    clipped: list[Any]
    # For each slot, its value under each candidate rule: one sketch for each tensor.
    values: dict[Slot, np.ndarray] = field(default_factory=dict)
    changes: dict[int, tuple[str, np.ndarray]] = field(default_factory=dict)
    metric_variables: set[int] = field(default_factory=set)
    clips_gradients: bool = False

    def observe(self, step: Step, slot: Slot, values: Sequence[Any]) -> None:
        if slot.kind == "gradient":
            self.clips_gradients |= not set(map(id, self.clipped)).isdisjoint(map(id, values))
        if slot.kind == "rows":
            rows = tf.cast(tf.size(values[0].indices), tf.float64)
            sketches = rows[None, None]
        else:
            sketches = tf.constant(np.stack([_sketch(value) for value in values]))
        terms = [step.weighted(sketches, rule) for rule in _CANDIDATES]
        self.values[slot] = step.sum_now([tf.stack(terms)])[0].numpy()

    def note_metrics(self, metrics: Sequence[Any]) -> None:
        self.metric_variables |= {id(v._value) for metric in metrics for v in metric.variables}


def _sketch(value: Any) -> np.ndarray:
    """A few sums that differ if the tensor does, and that add up as the tensors do."""
    flat = np.ravel(tf.cast(tf.convert_to_tensor(value), tf.float32).numpy())
    signs = np.resize(np.cos(np.arange(4099, dtype=np.float32) ** 2), flat.size)
    padded = np.pad(flat * signs, (0, -flat.size % _SKETCH))
    return np.asarray(padded.reshape(-1, _SKETCH).sum(0, dtype=np.float64))


def examine(context: Context, default: Rule, trial: Trial, *, is_half: bool) -> Verdict:
    """Every rank calls this at the same point, and gets the same verdict."""
    gang = context.gang
    tolerance = 5e-2 if is_half else 5e-3 if "GPU" in gang.devices[0] else 5e-4
    verdict = Verdict(Plan(default))
    stock_calls = gang.stock_calls
    try:
        reference = _try(context, trial, Plan(default, whole=True))
        if gang.stock_calls != stock_calls:
            # It communicates by itself, so it was written for TensorFlow's convention.
            return Verdict(Plan(Rule.SUM))
        if reference.clips_gradients:
            cause = "it clips gradients itself (give the optimizer `global_clipnorm` instead)"
            return Verdict(Plan(default), cause)
        for _ in range(_MOST_TRIALS):
            found = _try(context, trial, verdict.plan)
            if not _revise(verdict, reference, found, tolerance):
                break
        else:
            verdict.cause = "no way of adding up its parts gives the whole batch's gradient"
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        verdict.cause = f"it fails on a smaller batch ({type(error).__name__}: {reason})"
        return verdict
    changed = _differing_variable(reference, found, tolerance)
    if gang.any(changed is not None, "split check") and not verdict.cause:
        verdict.cause = f"it updates the variable {changed or ''} from the batch by itself"
    return verdict


def _revise(verdict: Verdict, reference: _Findings, found: _Findings, tolerance: float) -> bool:
    """Correct the plan where it gave a wrong value. Returns whether to try it again."""
    plan = verdict.plan
    verdict.inexact = []
    if reference.values.keys() != found.values.keys():
        verdict.cause = "it takes other steps on part of a batch than on the whole"
        return False
    losses_changed = False
    for slot, candidates in found.values.items():
        # What comes after a loss that has just been corrected is judged in the next trial.
        if losses_changed and "loss" not in slot.kind:
            return True
        wanted = reference.values[slot][0]
        fits = [
            r for r, c in zip(_CANDIDATES, candidates, strict=True) if _close(c, wanted, tolerance)
        ]
        usual = Rule.MEAN if slot.kind == "added loss" else plan.default
        if slot.kind == "loss":
            # A loss of zero shows nothing, as a triplet loss often gives on so few samples.
            if (usual not in fits or not wanted.any()) and slot not in plan.rules:
                plan.rules[slot], losses_changed = Rule.GATHER, True
        elif slot.kind == "rows":
            plan.rules[slot] = Rule.SUM if Rule.SUM in fits else Rule.DENSE
        elif fits:
            if plan.rules.get(slot, usual) not in fits:
                plan.rules[slot] = fits[0]
                losses_changed |= slot.kind == "added loss"
        elif slot.kind in _ONLY_LOGGED:
            verdict.inexact.append(slot.name)
        else:
            what = "a loss from add_loss" if slot.kind == "added loss" else "its gradient"
            verdict.cause = f"{what} depends on several samples at once"
            return False
    return losses_changed


def _close(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    if not np.isfinite(wanted).all():
        return True
    errors, sizes = np.linalg.norm(found - wanted, axis=-1), np.linalg.norm(wanted, axis=-1)
    # A tensor that is all rounding error is measured against its larger neighbours.
    return bool((errors <= tolerance * (sizes + 0.02 * sizes.max()) + 1e-9).all())


def _differing_variable(reference: _Findings, found: _Findings, tolerance: float) -> str | None:
    for key in (reference.changes.keys() | found.changes.keys()) - reference.metric_variables:
        name = (reference.changes.get(key) or found.changes[key])[0]
        wanted, got = (
            side.changes.get(key, (name, np.zeros(_SKETCH)))[1] for side in (reference, found)
        )
        if not _close(got, wanted, tolerance):
            return name
    return None


def _try(context: Context, trial: Trial, plan: Plan) -> _Findings:
    findings = _Findings(context.clipped)
    steps: list[Step] = []

    def observer(step: Step, slot: Slot, values: Sequence[Any]) -> None:
        steps.append(step)
        findings.observe(step, slot, values)

    with _held_still(context) as saved:
        trial(plan, observer)
        for variable, (before, *_) in saved:
            after = variables.copies(variable)[0].numpy()
            if variable.dtype.is_numeric and not np.array_equal(after, before, equal_nan=True):
                change = _sketch(np.subtract(after, before, dtype=np.float64))
                findings.changes[id(variable)] = (variable.name.partition(":")[0], change)
    findings.note_metrics([metric for step in steps for metric, _ in step.metrics.values()])
    return findings


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    with tf.init_scope():
        # It has just stopped every gradient tape, the step's own included.
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        yield


@contextlib.contextmanager
def _held_still(context: Context) -> Iterator[list[tuple[Any, list[Any]]]]:
    saved: list[tuple[Any, list[Any]]] = []

    def save(variable: Any) -> None:
        # Reading shares the variable's memory until the next write.
        saved.append((variable, [copy.read_value() for copy in variables.copies(variable)]))

    with (
        _eagerly(),
        tf.summary.record_if(False),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for variable in list(context.variables.alive.values()):
            save(variable)
        context.variables.on_creation.append(save)
        context.is_checking = True
        try:
            yield saved
        finally:
            context.is_checking = False
            context.clipped.clear()
            context.variables.on_creation.remove(save)
            for variable, values in saved:
                for copy, value in zip(variables.copies(variable), values, strict=True):
                    copy.assign(value)


def install(context: Context) -> None:
    for function in (tf.clip_by_value, tf.clip_by_norm, tf.clip_by_global_norm):
        override_everywhere(function, partial(_clip, context))


def _clip(context: Context, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Clipping that leaves the split check's gradients alone may still bite later."""
    result = original(*args, **kwargs)
    if context.is_checking:
        context.clipped.extend(tf.nest.flatten(result))
    return result


def uses_half_precision(model: Any = None) -> bool:
    layers = model._flatten_layers() if model else []
    policies = [keras.config.dtype_policy(), *(layer.dtype_policy for layer in layers)]
    return any("float16" in policy.compute_dtype for policy in policies)
