"""A training or test step on this rank's replicas: one graph call, and one collective."""

import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nbcluster.trainer.backends.tensorflow import split_check
from nbcluster.trainer.backends.tensorflow.batches import batch_of
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.gang import Tensor
from nbcluster.trainer.backends.tensorflow.plan import Plan, Rule, Share
from nbcluster.trainer.backends.tensorflow.replica_step import KerasStep
from nbcluster.trainer.backends.tensorflow.step import NeedsCollectiveError, Observer, Step
from nbcluster.trainer.backends.tensorflow.traces import Traces
from nbcluster.trainer.keras import separability
from nbcluster.trainer.keras.seam import Batch, StepResult


class StepFunction:
    def __init__(self, context: Context, model: Any, function: Callable[[Any], Any]) -> None:
        self._context, self._gang = context, context.gang
        self._model, self._function = model, function
        self._plan: Plan | None = None
        self._traces = Traces(self._on_replicas, eager=model.run_eagerly)
        self._compiles = bool(model.jit_compile)
        self._headers: dict[tuple[int, bool], tuple[list[Share], Tensor]] = {}

    def __call__(self, batch: Batch, has_control: bool) -> StepResult:
        self._plan = self._plan or self._make_plan(batch)
        shares, header = self._header(batch.total, has_control)
        parts = [batch.rows(share.start, share.start + share.rows) for share in shares]
        began = time.perf_counter()
        was_traced, (logs, controls, network) = self._traces(batch.total, parts, header)
        seconds = (time.perf_counter() - began, network) if was_traced else None
        return StepResult(logs, bool(controls), sum(share.rows for share in shares), seconds)

    def _header(self, total: int, has_control: bool) -> tuple[list[Share], Tensor]:
        assert self._plan is not None
        if (total, has_control) not in self._headers:
            shares = self._shares(total, self._plan)
            self._headers[total, has_control] = (
                shares,
                tf.constant([[*share, has_control] for share in shares]),
            )
        return self._headers[total, has_control]

    def _shares(self, total: int, plan: Plan) -> list[Share]:
        gang = self._gang
        replicas = gang.own_replicas
        return [Share.of(replica, gang.replicas, total, whole=plan.whole) for replica in replicas]

    def _new_step(self, plan: Plan, observer: Observer | None = None) -> KerasStep:
        # Keras's own step does nothing with the weights after `apply`, so that can wait.
        defers = separability.is_default(self._model, "train_step")

        def make_step(header: Tensor) -> Step:
            share = Share(*tf.unstack(header[:-1]))
            return Step(self._gang, plan, lambda: share, defers_gradients=defers, observer=observer)

        return KerasStep(self._context, self._function, make_step)

    def _on_replicas(self, parts: list[Any], header: Tensor) -> tuple[Any, Tensor, Tensor]:
        def on_replica(index: int) -> tuple[Any, Tensor, Tensor]:
            assert self._plan is not None
            one = self._new_step(self._plan)
            buffers, layout = self._first_half(one, parts[index], header[index])
            after = _compiled(one.after) if self._compiles else one.after
            logs, has_control = after(one.step.exchange(buffers), layout)
            return logs, has_control, sum(one.step.network_seconds, tf.zeros([], tf.float64))

        result: tuple[Any, Tensor, Tensor] = self._gang.each_replica(on_replica)
        return result

    def _first_half(self, one: KerasStep, data: Any, header: Tensor) -> Any:
        if self._compiles and not tf.executing_eagerly():
            try:
                first = _compiled(lambda data, header: one.before(data, header, in_xla=True))
                return first(data, header)
            except NeedsCollectiveError:
                self._compiles = False
            finally:
                one.step.move_to_current_graph()
        return one.before(data, header)

    def _make_plan(self, batch: Batch) -> Plan:
        gang, model = self._gang, self._model
        if gang.replicas == 1:
            return Plan()
        if not batch.divisible:
            return self._whole("the tensors of a batch differ in length")
        rows = split_check.sample_size(batch.total, gang.replicas)
        is_dense = all(isinstance(t, tf.Tensor | None) for t in tf.nest.flatten(batch.rows(0, 1)))
        if is_dense and separability.splits_by_sample(model):
            return Plan(is_plain=True)
        if rows < gang.replicas:
            return self._whole("its first batch has fewer samples than there are replicas")
        sample = batch_of(batch.rows(0, rows))

        def trial(plan: Plan, observer: Observer) -> None:
            shares = self._shares(rows, plan)

            def on_replica(index: int) -> None:
                start, count, *_ = shares[index]
                header = tf.constant([*shares[index], 0])
                self._new_step(plan, observer).run(sample.rows(start, start + count), header)

            gang.each_replica(on_replica)

        verdict = split_check.examine(
            self._context, Rule.MEAN, trial, is_half=split_check.uses_half_precision(model)
        )
        if verdict.cause:
            return self._whole(verdict.cause)
        if verdict.inexact:
            self._context.cell.outbox.notice(
                f"The logged value {', '.join(verdict.inexact)} depends on several samples at "
                "once, so it is an average over the replicas and differs from one machine's. "
                "Training is not affected."
            )
        return verdict.plan

    def _whole(self, cause: str) -> Plan:
        kind = "training" if self._function == self._model.train_step else "test"
        self._context.cell.outbox.notice(
            f"The {kind} step of {self._model.name} does not "
            f"split by sample: {cause}. So every worker computes each whole batch: the result is "
            "that of one machine, but no faster."
        )
        return Plan(whole=True)


def _compiled(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)
