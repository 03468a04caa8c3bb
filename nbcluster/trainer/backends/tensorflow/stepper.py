"""Keras's `train_function` and `test_function`: one graph call, and one collective, a step."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow.trainer import Trainer
from keras.src.trainers import trainer as base_trainer

from nbcluster.trainer.backends.tensorflow import split_check
from nbcluster.trainer.backends.tensorflow.batches import Batch
from nbcluster.trainer.backends.tensorflow.context import running_cell
from nbcluster.trainer.backends.tensorflow.gang import Tensor
from nbcluster.trainer.backends.tensorflow.patching import overrides
from nbcluster.trainer.backends.tensorflow.plan import Plan, Rule, Share
from nbcluster.trainer.backends.tensorflow.replica_step import KerasPass
from nbcluster.trainer.backends.tensorflow.step import NeedsCollectiveError, Observer, Step
from nbcluster.trainer.backends.tensorflow.traces import Traces
from nbcluster.trainer.keras import separability


@overrides(Trainer, "_make_function")
def _make_function(original: Any, model: Any, step_function: Any) -> "Stepper":
    return Stepper(model, step_function)


@overrides(Trainer, "_maybe_symbolic_build")
def _build_when_traced(original: Any, model: Any, **batch: Any) -> None:
    """As with no strategy. Keras's version fails on several workers, and without a `call`."""


@overrides(base_trainer, "_uses_multi_replica_tf_distribute")
def _allow_xla(original: Any, model: Any) -> bool:
    """XLA compiles the step on either side of the collective."""
    return False


class Stepper:
    def __init__(self, model: Any, function: Callable[[Any], Any]) -> None:
        self._model, self._function = model, function
        self._gang = running_cell().gang
        self._trains = function == model.train_step
        self._plan: Plan | None = None
        self._traces = Traces(self._on_replicas, eager=model.run_eagerly)
        self._compiles = bool(model.jit_compile)
        self._headers: dict[tuple[int, bool], tuple[list[Share], Tensor]] = {}
        self.reset_hooks()

    def reset_hooks(self) -> None:
        """`fit` sets these while it runs."""
        self.after_step: Callable[[], None] = lambda: None
        self.wants_to_save: Callable[[], bool] = lambda: False
        self.on_news: Callable[[], None] = lambda: running_cell().controls.exchange()

    def __call__(self, iterator: Iterator[Any]) -> Any:
        logs = _NO_STEP
        began = time.perf_counter()
        for item in islice(iterator, self._model.steps_per_execution):
            logs = self._step(item if isinstance(item, Batch) else Batch.of(item), began)
            began = time.perf_counter()
        if logs is _NO_STEP:
            raise StopIteration
        return logs

    def _step(self, batch: Batch, began: float) -> Any:
        cell = running_cell()
        if self._plan is None:
            self._plan = self._make_plan(batch)
        shares, header = self._header(batch.total, cell.controls.is_pending or self.wants_to_save())
        parts = [batch.rows(share.start, share.start + share.rows) for share in shares]
        fetched = time.perf_counter()
        known_trace, (logs, news, network) = self._traces(batch.total, parts, header)
        if self._trains:
            if known_trace:
                own, call = sum(share.rows for share in shares), time.perf_counter() - fetched
                cell.reporter.time_step(batch.total, own, fetched - began, call, network)
            self.after_step()
        if news:
            self.on_news()
        return logs

    def _header(self, total: int, news: bool) -> tuple[list[Share], Tensor]:
        assert self._plan is not None
        if (total, news) not in self._headers:
            shares = self._shares(total, self._plan)
            self._headers[total, news] = shares, tf.constant([[*share, news] for share in shares])
        return self._headers[total, news]

    def _shares(self, total: int, plan: Plan) -> list[Share]:
        gang = self._gang
        replicas = range(gang.first_replica, gang.first_replica + len(gang.devices))
        return [Share.of(replica, gang.replicas, total, whole=plan.whole) for replica in replicas]

    def _new_pass(self, plan: Plan, observer: Observer | None = None) -> KerasPass:
        # Keras's own step does nothing with the weights after `apply`, so that can wait.
        defers = separability.is_default(self._model, "train_step")

        def make_step(header: Tensor) -> Step:
            share = Share(*tf.unstack(header[:-1]))
            return Step(self._gang, plan, lambda: share, defers_gradients=defers, observer=observer)

        return KerasPass(self._function, make_step)

    def _on_replicas(self, parts: list[Any], header: Tensor) -> tuple[Any, Tensor, Tensor]:
        def on_replica(index: int) -> tuple[Any, Tensor, Tensor]:
            assert self._plan is not None
            one = self._new_pass(self._plan)
            holds, layout = self._first_half(one, parts[index], header[index])
            after = _compiled(one.after) if self._compiles else one.after
            logs, news = after(one.step.exchange(holds), layout)
            return logs, news, sum(one.step.network_seconds, tf.zeros([], tf.float64))

        result: tuple[Any, Tensor, Tensor] = self._gang.each_replica(on_replica)
        return result

    def _first_half(self, one: KerasPass, data: Any, header: Tensor) -> Any:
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
        rows = split_check.probe_rows(batch.total, gang.replicas)
        is_dense = all(isinstance(t, tf.Tensor | None) for t in tf.nest.flatten(batch.rows(0, 1)))
        if is_dense and separability.splits_by_sample(model):
            return Plan(is_plain=True)
        if rows < gang.replicas:
            return self._whole("its first batch has fewer samples than there are replicas")
        sample = Batch.of(batch.rows(0, rows))

        def trial(plan: Plan, observer: Observer) -> None:
            shares = self._shares(rows, plan)

            def on_replica(index: int) -> None:
                start, count, *_ = shares[index]
                header = tf.constant([*shares[index], 0])
                self._new_pass(plan, observer).run(sample.rows(start, start + count), header)

            gang.each_replica(on_replica)

        verdict = split_check.examine(
            gang, Rule.MEAN, trial, is_half=split_check.uses_half_precision(model)
        )
        if verdict.cause:
            return self._whole(verdict.cause)
        if verdict.inexact:
            running_cell().outbox.notice(
                f"The logged value {', '.join(verdict.inexact)} depends on several samples at "
                "once, so it is an average over the replicas and differs from one machine's. "
                "Training is not affected."
            )
        return verdict.plan

    def _whole(self, cause: str) -> Plan:
        running_cell().outbox.notice(
            f"The {'training' if self._trains else 'test'} step of {self._model.name} does not "
            f"split by sample: {cause}. So every worker computes each whole batch: the result is "
            "that of one machine, but no faster."
        )
        return Plan(whole=True)


_NO_STEP: Any = object()


def _compiled(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)
