"""Checking that a step splits by sample, and finding the rules under which it does.

The step runs eagerly on a few samples: once whole on every replica, which is what one process
computes, and then split. Randomness is held still, no gradient is applied, and every variable is
put back. Each value that a step combines is compared; a wrong rule is replaced and tried again.
"""

import re
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from nbcluster.trainer.core.gang import Gang
from nbcluster.trainer.core.tracebacks import is_the_users
from nbcluster.trainer.keras.splitting.coupling import Coupling, line_of
from nbcluster.trainer.keras.splitting.plan import Plan, Rule, Slot

_SKETCH = 61
CANDIDATES = (Rule.MEAN, Rule.SUM, Rule.SCALED_MEAN)
_MOST_TRIALS = 8
_ONLY_LOGGED = ("metric", "log")
# The step goes on to compute with these.
_PASSED_ON = ("added loss", "backward")
_USE_A_LOSS = "only a `keras.Loss`, or a function given to `compile`, may do that and stay split"


class UnsplittableError(Exception):
    """All ranks raise it in a trial, with the cause."""


class FailedTrialError(UnsplittableError):
    """The step has raised on some rank, perhaps only for lack of memory."""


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
class Findings:
    """Of one trial."""

    # For each slot, its value under each candidate rule: one sketch for each tensor.
    values: dict[Slot, np.ndarray] = field(default_factory=dict)
    couplings: dict[Slot, set[Coupling]] = field(default_factory=dict)
    # The name of each variable that has changed, and a sketch of the change.
    changes: dict[Hashable, tuple[str, np.ndarray]] = field(default_factory=dict)
    metric_variables: set[Hashable] = field(default_factory=set)
    clips_gradients: bool = False
    # The step has collectives of its own.
    communicates: bool = False
    # As under `torch.autocast`, which no dtype policy shows.
    casts_to_half: bool = False


class Attempt(Protocol):
    def __call__(self, plan: Plan, *, is_watched: bool) -> Findings:
        """Run the step on the sample, and follow its operations if it `is_watched`."""


def sketch(values: np.ndarray) -> np.ndarray:
    """A few sums that differ if the array does, and that add up as the arrays do."""
    flat = np.ravel(values)
    signs = np.resize(np.cos(np.arange(4099, dtype=np.float32) ** 2), flat.size)
    padded = np.pad(flat * signs, (0, -flat.size % _SKETCH))
    return np.asarray(padded.reshape(-1, _SKETCH).sum(0, dtype=np.float64))


class _Bounds(NamedTuple):
    relative: float
    absolute: float


def judge(gang: Gang, plan: Plan, attempt: Attempt, model: Any, *, is_later: bool) -> Verdict:
    """Every rank calls this at the same point, and gets the same verdict. `plan` is the one to
    begin with."""
    verdict = Verdict(replace(plan, rules=dict(plan.rules)))
    try:
        reference = attempt(Plan(plan.default, whole=True), is_watched=True)
        if reference.communicates:
            return Verdict(Plan(Rule.SUM))
        if reference.clips_gradients:
            cause = "it clips gradients itself (give the optimizer `global_clipnorm` instead)"
            return Verdict(plan, cause)
        _heed_couplings(verdict, reference)
        if verdict.cause:
            return verdict
        bounds = _bounds(gang, reference.casts_to_half or _uses_half_precision(model), is_later)
        for _ in range(_MOST_TRIALS):
            found = attempt(verdict.plan, is_watched=False)
            if not _revise(verdict, reference, found, bounds, is_later=is_later):
                break
        else:
            verdict.cause = "no way of adding up its parts gives the whole batch's gradient"
    except UnsplittableError as error:
        return Verdict(plan, str(error), has_failed=isinstance(error, FailedTrialError))
    except Exception as error:
        return Verdict(plan, failure(error, model), has_failed=True)
    changed = _differing_variable(reference, found, bounds)
    if gang.any(changed is not None, "split check") and not verdict.cause:
        fix = "keep such a statistic in a Keras metric"
        verdict.cause = f"it updates the variable {changed or ''} from the batch by itself ({fix})"
    return verdict


def _bounds(gang: Gang, is_half: bool, is_later: bool) -> _Bounds:
    relative = 5e-2 if is_half else 5e-3 if "GPU" in gang.devices[0] else 5e-4
    # A well-trained model's gradients are largely rounding error.
    return _Bounds(max(relative, 5e-3), 1e-5) if is_later else _Bounds(relative, 1e-9)


def _heed_couplings(verdict: Verdict, reference: Findings) -> None:
    """What will differ on some batch, though perhaps not on this one."""
    for slot, couplings in reference.couplings.items():
        for coupling in sorted(c for c in couplings if c.is_certain):
            if slot.kind == "loss" and coupling.is_in_loss:
                verdict.plan.rules[slot] = Rule.GATHER
            elif slot.kind in (*_PASSED_ON, "gradient") and not coupling.is_in_loss:
                cause = f"it divides by a total over the batch at {coupling.where} ({_USE_A_LOSS})"
                verdict.cause = verdict.cause or cause


def failure(error: Exception, model: Any) -> str:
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
    verdict: Verdict, reference: Findings, found: Findings, bounds: _Bounds, *, is_later: bool
) -> bool:
    """Correct the plan where it gave a wrong value. Returns whether to try it again."""
    plan = verdict.plan
    verdict.inexact = []
    if reference.values.keys() != found.values.keys():
        verdict.cause = "it takes other steps on part of a batch than on the whole"
        return False
    is_revised = False
    for slot, candidates in found.values.items():
        # What comes after a value that has just been corrected is judged in the next trial.
        if is_revised and "loss" not in slot.kind:
            return True
        wanted = reference.values[slot][0]
        fits = [r for r, c in zip(CANDIDATES, candidates, strict=True) if _close(c, wanted, bounds)]
        usual = Rule.MEAN if slot.kind == "added loss" else plan.default
        if slot.kind == "loss":
            # A loss of zero shows nothing, as a triplet loss often gives on so few samples.
            is_unproven = not is_later and not wanted.any()
            if (usual not in fits or is_unproven) and slot not in plan.rules:
                plan.rules[slot], is_revised = Rule.GATHER, True
        elif slot.kind == "rows":
            if Rule.SUM not in fits:
                plan.rules[slot] = Rule.DENSE
        elif fits:
            if plan.rules.get(slot, usual) not in fits:
                plan.rules[slot] = fits[0]
                is_revised |= slot.kind in _PASSED_ON
        elif slot.kind in _ONLY_LOGGED:
            verdict.inexact.append(slot.name)
        elif losses := _losses_that_mix(reference, plan):
            # Their values may have been too close to show it.
            plan.rules |= dict.fromkeys(losses, Rule.GATHER)
            return True
        else:
            what = "a loss from add_loss" if slot.kind == "added loss" else "its gradient"
            places = sorted(c.where for c in reference.couplings.get(slot, ()) if not c.is_in_loss)
            where = f", at {places[0]}" if places else ""
            verdict.cause = f"{what} depends on several samples at once{where} ({_USE_A_LOSS})"
            return False
    return is_revised


def _losses_that_mix(reference: Findings, plan: Plan) -> list[Slot]:
    return [
        slot
        for slot, couplings in reference.couplings.items()
        if slot.kind == "loss" and slot not in plan.rules and any(c.is_in_loss for c in couplings)
    ]


def _close(found: np.ndarray, wanted: np.ndarray, bounds: _Bounds) -> bool:
    if not np.isfinite(wanted).all():
        return True
    errors, sizes = np.linalg.norm(found - wanted, axis=-1), np.linalg.norm(wanted, axis=-1)
    # A tensor that is all rounding error is measured against its larger neighbours.
    return bool((errors <= bounds.relative * (sizes + 0.02 * sizes.max()) + bounds.absolute).all())


def _differing_variable(reference: Findings, found: Findings, bounds: _Bounds) -> str | None:
    for key in (reference.changes.keys() | found.changes.keys()) - reference.metric_variables:
        name = (reference.changes.get(key) or found.changes[key])[0]
        wanted, got = (
            side.changes.get(key, (name, np.zeros(_SKETCH)))[1] for side in (reference, found)
        )
        if not _close(got, wanted, bounds):
            return name
    return None


def _uses_half_precision(model: Any) -> bool:
    layers = model._flatten_layers() if model else []
    policies = [keras.config.dtype_policy(), *(layer.dtype_policy for layer in layers)]
    return any("float16" in policy.compute_dtype for policy in policies)
