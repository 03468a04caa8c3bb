"""Running the split check's trials in TensorFlow."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe

from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.coupling import CouplingWatch
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.core.overrides import override, override_everywhere
from nbcluster.trainer.keras.splitting.plan import Plan, Slot
from nbcluster.trainer.keras.splitting.step import Observer
from nbcluster.trainer.keras.splitting.verdict import CANDIDATES, Findings, Verdict, judge, sketch
from nbcluster.trainer.tf_io.tensors import copies

# Runs the step on the sample under a plan. It gives each replica's Step the observer, and runs it
# within what the watcher returns for that replica's data.
Watcher = Callable[[Any], AbstractContextManager[None]]
Trial = Callable[[Plan, Observer, Watcher], None]


@dataclass
class _Findings(Findings):
    clipped: list[Any] = field(default_factory=list)
    watch: CouplingWatch | None = None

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
        terms = [step.weighted(sketches, rule) for rule in CANDIDATES]
        self.values[slot] = step.sum_now([tf.stack(terms)])[0].numpy()

    def note_metrics(self, metrics: Sequence[Any]) -> None:
        self.metric_variables |= {id(v._value) for metric in metrics for v in metric.variables}


def _sketch(value: Any) -> np.ndarray:
    return sketch(tf.cast(tf.convert_to_tensor(value), tf.float32).numpy())


def examine(
    context: Context,
    plan: Plan,
    trial: Trial,
    rows: int,
    model: Any = None,
    *,
    is_later: bool = False,
) -> Verdict:
    stock_calls = context.gang.stock_calls

    def attempt(plan: Plan, *, is_watched: bool) -> Findings:
        findings = _try(context, trial, plan, rows if is_watched else 0)
        # It was then written for TensorFlow's convention.
        findings.communicates = context.gang.stock_calls != stock_calls
        return findings

    return judge(context.gang, plan, attempt, model, is_later=is_later)


def _try(context: Context, trial: Trial, plan: Plan, watched_rows: int = 0) -> _Findings:
    findings = _Findings(clipped=context.clipped)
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
