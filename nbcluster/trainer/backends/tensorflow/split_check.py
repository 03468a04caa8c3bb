"""Checking that a step splits by sample, and finding the rules under which it does.

The step runs eagerly on a few samples: once whole on every replica, which is what one process
computes, and then split. Randomness is held still, no gradient is applied, and every variable is
put back. Each value that a step combines is compared; a wrong rule is replaced and tried again.
"""

import contextlib
import io
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe

from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.coupling import Coupling, CouplingWatch, line_of
from nbcluster.trainer.backends.tensorflow.plan import Plan, Rule, Slot
from nbcluster.trainer.backends.tensorflow.step import Observer, Step
from nbcluster.trainer.core.overrides import override, override_everywhere
from nbcluster.trainer.core.tracebacks import is_the_users
from nbcluster.trainer.tf_io.tensors import copies

# Runs the step on the sample under a plan. It gives each replica's Step the observer, and runs it
# within what the watcher returns for that replica's data.
Watcher = Callable[[Any], AbstractContextManager[None]]
Trial = Callable[[Plan, Observer, Watcher], None]

_SKETCH = 61
_CANDIDATES = (Rule.MEAN, Rule.SUM, Rule.SCALED_MEAN)
_MOST_TRIALS = 8
_ONLY_LOGGED = ("metric", "log")
_USE_A_LOSS = "only a `keras.Loss`, or a function given to `compile`, may do that and stay split"


def sample_size(total: int, replicas: int) -> int:
    """Few rows. A prime number of them is shared unevenly, as even shares hide a wrong weighting,
    and tells the batch's axis from the others."""
    most = min(total, max(17, 4 * replicas))
    primes = (n for n in range(most, replicas, -1) if all(n % d for d in range(2, n)))
    return next(primes, most)


@dataclass
class Verdict:
    plan: Plan
    # Why the step does not split, if it does not.
    cause: str | None = None
    # Logged values that no rule reproduces. They do not affect training.
    inexact: list[str] = field(default_factory=list)
    # The check itself could not run.
    has_failed: bool = False


@dataclass
class _Findings:
    clipped: list[Any]
    # For each slot, its value under each candidate rule: one sketch for each tensor.
    values: dict[Slot, np.ndarray] = field(default_factory=dict)
    changes: dict[int, tuple[str, np.ndarray]] = field(default_factory=dict)
    metric_variables: set[int] = field(default_factory=set)
    clips_gradients: bool = False
    watch: CouplingWatch | None = None
    couplings: dict[Slot, set[Coupling]] = field(default_factory=dict)

    def observe(self, step: Step, slot: Slot, values: Sequence[Any]) -> None:
        if self.watch:
            self.couplings.setdefault(slot, set()).update(self.watch.behind(values))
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


class _Bounds(NamedTuple):
    relative: float
    absolute: float


def examine(
    context: Context,
    plan: Plan,
    trial: Trial,
    rows: int,
    model: Any = None,
    *,
    is_later: bool = False,
) -> Verdict:
    """Every rank calls this at the same point, and gets the same verdict. `plan` is the one to
    begin with, and `rows` the size of the sample."""
    gang = context.gang
    relative = 5e-2 if _uses_half_precision(model) else 5e-3 if "GPU" in gang.devices[0] else 5e-4
    # A well-trained model's gradients are largely rounding error.
    bounds = _Bounds(max(relative, 5e-3), 1e-5) if is_later else _Bounds(relative, 1e-9)
    verdict = Verdict(replace(plan, rules=dict(plan.rules)))
    stock_calls = gang.stock_calls
    try:
        reference = _try(context, trial, Plan(plan.default, whole=True), rows)
        if gang.stock_calls != stock_calls:
            # It communicates by itself, so it was written for TensorFlow's convention.
            return Verdict(Plan(Rule.SUM))
        if reference.clips_gradients:
            cause = "it clips gradients itself (give the optimizer `global_clipnorm` instead)"
            return Verdict(plan, cause)
        _heed_couplings(verdict, reference)
        if verdict.cause:
            return verdict
        for _ in range(_MOST_TRIALS):
            found = _try(context, trial, verdict.plan)
            if not _revise(verdict, reference, found, bounds, is_later=is_later):
                break
        else:
            verdict.cause = "no way of adding up its parts gives the whole batch's gradient"
    except Exception as error:
        return Verdict(plan, _failure(error, model), has_failed=True)
    changed = _differing_variable(reference, found, bounds)
    if gang.any(changed is not None, "split check") and not verdict.cause:
        fix = "keep such a statistic in a Keras metric"
        verdict.cause = f"it updates the variable {changed or ''} from the batch by itself ({fix})"
    return verdict


def _heed_couplings(verdict: Verdict, reference: _Findings) -> None:
    """What will differ on some batch, though perhaps not on this one."""
    for slot, couplings in reference.couplings.items():
        for coupling in sorted(c for c in couplings if c.is_certain):
            if slot.kind == "loss" and coupling.is_in_loss:
                verdict.plan.rules[slot] = Rule.GATHER
            elif slot.kind in ("gradient", "added loss") and not coupling.is_in_loss:
                cause = f"it divides by a total over the batch at {coupling.where} ({_USE_A_LOSS})"
                verdict.cause = verdict.cause or cause


def _failure(error: Exception, model: Any) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    users = [line_of(*place) for place in frames if is_the_users(place[0].f_code.co_filename)]
    layers = model._flatten_layers() if model else []
    if stateful := [layer.name for layer in layers if getattr(layer, "stateful", False)]:
        cause = f"the layer {stateful[0]} has a state for each row"
        return f"it fails on a smaller batch, as {cause} (to split it, do without `stateful=True`)"
    called = re.search(r"when calling (\w+)\.call", str(error))
    where = f" at {users[-1]}" if users else f" in a {called[1]} layer" if called else ""
    fix = "if the batch size is written there, take it from `keras.ops.shape(x)[0]` instead"
    if isinstance(error, TypeError | AttributeError):
        # Keras puts the layer's name first, and the error itself in bold.
        bold = re.search("\x1b\\[1m(.*?)(\x1b|$)", str(error), re.MULTILINE)
        fix = (bold[1] if bold else str(error).strip().partition("\n")[0])[:200]
    return f"it fails on a smaller batch{where} ({fix})"


def _revise(
    verdict: Verdict, reference: _Findings, found: _Findings, bounds: _Bounds, *, is_later: bool
) -> bool:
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
            r for r, c in zip(_CANDIDATES, candidates, strict=True) if _close(c, wanted, bounds)
        ]
        usual = Rule.MEAN if slot.kind == "added loss" else plan.default
        if slot.kind == "loss":
            # A loss of zero shows nothing, as a triplet loss often gives on so few samples.
            is_unproven = not is_later and not wanted.any()
            if (usual not in fits or is_unproven) and slot not in plan.rules:
                plan.rules[slot], losses_changed = Rule.GATHER, True
        elif slot.kind == "rows":
            if Rule.SUM not in fits:
                plan.rules[slot] = Rule.DENSE
        elif fits:
            if plan.rules.get(slot, usual) not in fits:
                plan.rules[slot] = fits[0]
                losses_changed |= slot.kind == "added loss"
        elif slot.kind in _ONLY_LOGGED:
            verdict.inexact.append(slot.name)
        else:
            what = "a loss from add_loss" if slot.kind == "added loss" else "its gradient"
            places = sorted(c.where for c in reference.couplings.get(slot, ()) if not c.is_in_loss)
            where = f", at {places[0]}" if places else ""
            verdict.cause = f"{what} depends on several samples at once{where} ({_USE_A_LOSS})"
            return False
    return losses_changed


def _close(found: np.ndarray, wanted: np.ndarray, bounds: _Bounds) -> bool:
    if not np.isfinite(wanted).all():
        return True
    errors, sizes = np.linalg.norm(found - wanted, axis=-1), np.linalg.norm(wanted, axis=-1)
    # A tensor that is all rounding error is measured against its larger neighbours.
    return bool((errors <= bounds.relative * (sizes + 0.02 * sizes.max()) + bounds.absolute).all())


def _differing_variable(reference: _Findings, found: _Findings, bounds: _Bounds) -> str | None:
    for key in (reference.changes.keys() | found.changes.keys()) - reference.metric_variables:
        name = (reference.changes.get(key) or found.changes[key])[0]
        wanted, got = (
            side.changes.get(key, (name, np.zeros(_SKETCH)))[1] for side in (reference, found)
        )
        if not _close(got, wanted, bounds):
            return name
    return None


def _try(context: Context, trial: Trial, plan: Plan, watched_rows: int = 0) -> _Findings:
    findings = _Findings(context.clipped)
    steps: list[Step] = []

    def observer(step: Step, slot: Slot, values: Sequence[Any]) -> None:
        steps.append(step)
        findings.observe(step, slot, values)

    def watcher(data: Any) -> AbstractContextManager[None]:
        if not watched_rows or findings.watch:
            return contextlib.nullcontext()
        findings.watch = context.watch = CouplingWatch(data, watched_rows)
        return findings.watch.watching()

    with held_still(context) as saved:
        trial(plan, observer, watcher)
        for variable, (before, *_) in saved:
            after = copies(variable)[0].numpy()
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
def held_still(context: Context) -> Iterator[list[tuple[Any, list[Any]]]]:
    saved: list[tuple[Any, list[Any]]] = []

    def save(variable: Any) -> None:
        # Reading shares the variable's memory until the next write.
        saved.append((variable, [copy.read_value() for copy in copies(variable)]))

    with (
        _eagerly(),
        tf.summary.record_if(False),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for variable in list(context.variables.alive.values()):
            save(variable)
        context.variables.on_creation.append(save)
        context.check_is_running = True
        try:
            yield saved
        finally:
            context.check_is_running, context.watch = False, None
            context.clipped.clear()
            context.variables.on_creation.remove(save)
            for variable, values in saved:
                for copy, value in zip(copies(variable), values, strict=True):
                    copy.assign(value)


def install(context: Context) -> None:
    override(tf.GradientTape, "gradient", partial(_gradient, context))
    for function in (tf.clip_by_value, tf.clip_by_norm, tf.clip_by_global_norm):
        override_everywhere(function, partial(_clip, context))


def _gradient(
    context: Context, original: Any, tape: Any, target: Any, *args: Any, **kwargs: Any
) -> Any:
    gradients = original(tape, target, *args, **kwargs)
    if context.watch:
        context.watch.pass_on(target, gradients)
    return gradients


def _clip(context: Context, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Clipping that leaves the split check's gradients alone may still bite later."""
    result = original(*args, **kwargs)
    if context.is_checking:
        context.clipped.extend(tf.nest.flatten(result))
    return result


def _uses_half_precision(model: Any) -> bool:
    layers = model._flatten_layers() if model else []
    policies = [keras.config.dtype_policy(), *(layer.dtype_policy for layer in layers)]
    return any("float16" in policy.compute_dtype for policy in policies)
