"""A training or test step on this rank's replicas: one graph call, and one collective."""

import contextlib
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from nbcluster.trainer.backends.tensorflow import split_check, traces
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.placing import Placer
from nbcluster.trainer.backends.tensorflow.replica_step import KerasStep
from nbcluster.trainer.backends.tensorflow.step import NeedsCollectiveError, Step
from nbcluster.trainer.backends.tensorflow.traces import Call, Pending, Traces
from nbcluster.trainer.keras import separability
from nbcluster.trainer.keras.balance import Balancer
from nbcluster.trainer.keras.seam import Batch, StepResults
from nbcluster.trainer.keras.splitting.plan import Plan, Share
from nbcluster.trainer.keras.splitting.planner import Planner
from nbcluster.trainer.keras.splitting.step import Observer
from nbcluster.trainer.keras.splitting.verdict import Verdict, sample_size
from nbcluster.trainer.tf_io.batches import batch_of
from nbcluster.trainer.tf_io.tensors import Tensor


class _Launch(NamedTuple):
    pending: list[Pending]
    totals: list[int]
    own_rows: int
    gathering_seconds: float
    seconds: float
    was_traced: bool


class StepFunction:
    def __init__(
        self,
        context: Context,
        model: Any,
        function: Callable[[Any], Any],
        level: Callable[[], None],
    ) -> None:
        """`level` makes the replicas' moving statistics equal."""
        self._level = level
        self._context, self._gang = context, context.gang
        self._model, self._function = model, function
        self._planner = Planner(context, model, self, trains=function == model.train_step)
        self._balancer, self._placer = Balancer(self._gang), Placer(self._gang)
        self._latest: Batch | None = None
        self._compiles = bool(model.jit_compile)
        self._adopt(None)

    def _adopt(self, plan: Plan | None) -> None:
        self._plan, self._is_deterministic = plan, is_op_determinism_enabled()
        self._traces = Traces(self._on_replicas, eager=self._model.run_eagerly)
        self._headers: dict[tuple[int, bool, bool], tuple[list[Share], Tensor]] = {}

    def launch(self, batches: Sequence[Batch], has_control: bool | None) -> "_Launch":
        if self._plan is None or self._is_deterministic != is_op_determinism_enabled():
            self._adopt(self._plan or self._first_plan(batches[0]))
        gathering = time.perf_counter()
        parts = [self._placer.parts(batch, self._own_shares(batch)) for batch in batches]
        ahead = batches[-1]
        while ahead.following:
            ahead = ahead.following
            self._placer.prefetch(ahead, self._own_shares(ahead))
        began = time.perf_counter()
        is_due = has_control is not None and self._planner.is_due(parts[-1][0])
        calls = [
            Call(
                None if batch.has_open_rows or self._is_balanced else batch.total,
                own,
                self._header(batch.total, bool(has_control), is_due)[1],
            )
            for batch, own in zip(batches, parts, strict=True)
        ]
        # A loop has one header. A rank's own rows may be as many in batches of different sizes.
        totals = [batch.total for batch in batches]
        may_loop = len(batches) == batches[0].together > 1 and len(set(totals)) == 1
        was_traced, pending = self._traces(calls, may_loop=may_loop)
        self._latest = batches[-1]
        return _Launch(
            pending,
            totals,
            sum(share.rows for batch in batches for share in self._own_shares(batch)),
            began - gathering,
            time.perf_counter() - began,
            was_traced,
        )

    def read(self, launches: Sequence["_Launch"]) -> StepResults:
        began = time.perf_counter()
        outputs = traces.read([each for launch in launches for each in launch.pending])
        seconds = time.perf_counter() - began + sum(launch.seconds for launch in launches)
        network, last = sum(each.network_seconds for each in outputs), outputs[-1]
        totals = [total for launch in launches for total in launch.totals]
        own = sum(launch.own_rows for launch in launches)
        is_timed, is_balanced = all(launch.was_traced for launch in launches), self._is_balanced
        batch, self._latest = self._latest, None
        if rechecks := self._planner.rechecks:
            assert self._plan is not None
            rechecks.note_step(seconds, len(totals))
            if last.is_check_due and batch and (plan := self._planner.again(batch, self._plan)):
                self._adopt(plan)
        if is_balanced:
            busy = sum(launch.gathering_seconds for launch in launches) + seconds - network
            if self._balancer.note_step(own, busy if is_timed else None):
                self._headers.clear()
        ends = accumulate(len(launch.pending) for launch in launches)
        logs = [outputs[end - 1].logs for end in ends]
        times = (seconds, network) if is_timed else None
        return StepResults(logs, last.has_control, sum(totals), own, times)

    def _own_shares(self, batch: Batch) -> list[Share]:
        return self._header(batch.total, False, False)[0]

    @property
    def _is_balanced(self) -> bool:
        is_shared = self._gang.ranks > 1 and self._plan is not None and not self._plan.whole
        return is_shared and self._context.cell.spec.balance

    def _header(self, total: int, control: bool, check: bool) -> tuple[list[Share], Tensor]:
        assert self._plan is not None
        if (key := (total, control, check)) not in self._headers:
            shares = self._shares(total, self._plan)
            if self._is_balanced and total >= self._gang.replicas:
                ends, own = self._balancer.bounds(total), self._gang.own_replicas
                shares = [Share(ends[at], ends[at + 1] - ends[at], total, 1) for at in own]
            self._headers[key] = shares, tf.constant([[*s, control, check] for s in shares])
        return self._headers[key]

    def _shares(self, total: int, plan: Plan) -> list[Share]:
        gang = self._gang
        replicas = gang.own_replicas
        return [Share.of(replica, gang.replicas, total, whole=plan.whole) for replica in replicas]

    def _new_step(self, plan: Plan, observer: Observer | None = None) -> KerasStep:
        # Keras's own step does nothing with the weights after `apply`, so that can wait.
        defers = separability.is_default(self._model, "train_step")

        def make_step(header: Tensor) -> Step:
            share = Share(*tf.unstack(header[:-2]))
            return Step(self._gang, plan, lambda: share, defers_gradients=defers, observer=observer)

        return KerasStep(self._context, self._function, make_step)

    def _on_replicas(self, parts: list[Any], header: Tensor) -> tuple[Any, Tensor, Tensor]:
        def on_replica(index: int) -> tuple[Any, Tensor, Tensor]:
            assert self._plan is not None
            one = self._new_step(self._plan)
            buffers, layout = self._first_half(one, parts[index], header[index])
            after = _compiled(one.after) if self._compiles else one.after
            logs, flags = after(one.step.exchange(buffers), layout)
            return logs, flags, sum(one.step.network_seconds, tf.zeros([], tf.float64))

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

    def _first_plan(self, batch: Batch) -> Plan:
        is_split = self._gang.replicas > 1 and batch.divisible
        leaves = tf.nest.flatten(batch.rows(0, 1)) if is_split else []
        is_dense = all(isinstance(leaf, tf.Tensor | None) for leaf in leaves)
        return self._planner.first(batch, is_dense=is_dense)

    def examine(self, batch: Batch, plan: Plan, *, is_later: bool) -> Verdict:
        rows = sample_size(batch.total, self._gang.replicas)
        sample = batch_of(batch.rows(0, rows))

        def trial(plan: Plan, observer: Observer, watcher: split_check.Watcher) -> None:
            shares = self._shares(rows, plan)

            def on_replica(index: int) -> None:
                start, count, *_ = shares[index]
                data, header = (
                    sample.rows(start, start + count),
                    tf.constant([*shares[index], 0, 0]),
                )
                with watcher(data):
                    self._new_step(plan, observer).run(data, header)

            self._gang.each_replica(on_replica)

        context = self._context
        with split_check.held_still(context) if is_later else contextlib.nullcontext():
            if is_later:
                self._level()
            return split_check.examine(context, plan, trial, rows, self._model, is_later=is_later)

    def shape(self, data: Any) -> tuple[Any, ...]:
        leaves = (leaf for leaf in tf.nest.flatten(data) if leaf is not None)
        return tuple(tuple(leaf.shape[1:]) for leaf in leaves if leaf.shape.rank)


def _compiled(function: Callable[..., Any]) -> Any:
    return tf.function(function, jit_compile=True, autograph=False)
