"""A replica's `Step` in TensorFlow, where it may be traced."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled

from nbcluster.trainer.backends.tensorflow.bucket import (
    Bucket,
    Buffers,
    Reduced,
    is_early,
    place_rows,
    wire_dtype,
)
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.keras.splitting import step
from nbcluster.trainer.keras.splitting.plan import Plan, Rule, Share
from nbcluster.trainer.tf_io.tensors import Tensor


class NeedsCollectiveError(Exception):
    """The step communicates before its end, so XLA cannot compile it as one piece."""


class Result(NamedTuple):
    """A tensor that came from a metric's `result`."""

    tensor: Tensor
    metric: Any
    read_again: Callable[[], Tensor]


class Step(step.Step):
    gang: Gang

    def __init__(
        self,
        gang: Gang,
        plan: Plan,
        share: Callable[[], Share],
        *,
        defers_gradients: bool = False,
        observer: step.Observer | None = None,
    ) -> None:
        super().__init__(gang, plan, observer)
        self._share = share
        self._known_share: Share | None = None
        self.defers_gradients = defers_gradients
        self.in_xla = False
        # What travels at the end of the step, and what is then done with it, in order.
        self.bucket = Bucket()
        self.after_reduce: list[Callable[[Reduced], object]] = []
        # By their ids. Those of a metric that has changed since come with the whole batch's value.
        self.results: dict[int, Result] = {}
        self.settled: dict[int, tuple[Tensor, Tensor]] = {}
        self.network_seconds: list[Tensor] = []
        self.move_to_current_graph()

    def move_to_current_graph(self) -> None:
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    @property
    def share(self) -> Share:
        # Not a cached_property, whose lock would be held while this replica waits for the others.
        if self._known_share is None:
            with self.at_top_level():
                self._known_share = self._share()
        return self._known_share

    @contextmanager
    def at_top_level(self) -> Iterator[None]:
        """Tensors made here can be used after the `tf.cond` or loop that is being traced."""
        if self._graph is None or self.is_at_top_level:
            yield
        else:
            with self._graph.as_default():
                yield

    @property
    def is_at_top_level(self) -> bool:
        return bool(tf.executing_eagerly()) or self._graph is tf.compat.v1.get_default_graph()

    def values_of(self, variables: Sequence[Any]) -> list[Tensor]:
        with self.at_top_level():
            return [tf.identity(variable.value) for variable in variables]

    def rank_of(self, leaf: Any) -> int | None:
        return leaf.shape.rank if isinstance(leaf, tf.Tensor) and leaf.dtype != tf.string else None

    def factor(self, rule: Rule, dtype: Any) -> Tensor:
        if rule is Rule.SUM and self.plan.default is Rule.SUM and not self.plan.whole:
            # In `strategy.run`, finding out the share would cost a collective.
            return tf.ones([], dtype)
        return _factor(
            Rule.MEAN if self.plan.whole else rule, self.share, self.gang.replicas, dtype
        )

    def weighted(self, value: Tensor, rule: Rule) -> Tensor:
        return tf.math.multiply_no_nan(value, self.factor(rule, value.dtype))

    def convert(self, value: Tensor, given: Rule, wanted: Rule) -> Tensor:
        if given is wanted:
            return value
        return tf.math.divide_no_nan(self.weighted(value, given), self.factor(wanted, value.dtype))

    def exchange(self, buffers: Buffers) -> Buffers:
        if self.in_xla and self.gang.replicas > 1:
            raise NeedsCollectiveError
        # TensorFlow refuses to read the clock once it has been told to be deterministic.
        is_timed = (
            self._graph is tf.compat.v1.get_default_graph() and not is_op_determinism_enabled()
        )
        summed = {name: self.gang.sum(part) for name, part in buffers.items() if is_early(name)}
        rest = {name: part for name, part in buffers.items() if name not in summed}
        if self.gang.replicas == 1 or not is_timed:
            return summed | {name: self.gang.sum(part) for name, part in rest.items()}
        with tf.control_dependencies(list(buffers.values())):
            before = tf.timestamp()
        if summed and (order := tf.compat.v1.get_default_graph().experimental_acd_manager):
            # As a stateful op, it would otherwise wait for the sums that were traced before it.
            order.run_independently(before.op)
        with tf.control_dependencies([before]):
            summed |= {name: self.gang.sum(part) for name, part in rest.items()}
        with tf.control_dependencies(list(summed.values())):
            self.network_seconds.append(tf.timestamp() - before)
        return summed

    def send(self, bucket: Bucket) -> Reduced:
        buffers, layout = bucket.flatten()
        return bucket.unflatten(self.exchange(buffers), layout)

    def sum_now(self, values: Sequence[Tensor]) -> list[Tensor]:
        bucket = Bucket()
        handles = [bucket.add(tf.stop_gradient(value)) for value in values]
        reduced = self.send(bucket)
        return [handle(reduced) for handle in handles]

    def places(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """For tensors with these numbers of rows: where each starts among all, and the totals."""
        replica = self.gang.replica()
        (table,) = self.sum_now([place_rows(rows[None], replica, self.gang.replicas)])
        is_copy = self.share.copies > 1
        starts = tf.where(is_copy, 0, tf.reduce_sum(table[:replica], 0))
        return starts, tf.where(is_copy, rows, tf.reduce_sum(table, 0))

    def gather(self, values: Sequence[Tensor]) -> list[Tensor]:
        starts, totals = self.places(tf.stack([tf.shape(value)[0] for value in values]))
        placed = [
            place_rows(tf.cast(value, wire_dtype(value.dtype)), starts[i], totals[i])
            for i, value in enumerate(values)
        ]
        wholes = self.sum_now([self.weighted(part, Rule.SUM) for part in placed])
        gathered = []
        for value, part, whole in zip(values, placed, wholes, strict=True):
            # Zero, but with a gradient that makes up for the factor that gradients get later.
            path = self.convert(part - tf.stop_gradient(part), Rule.SUM, self.plan.default)
            result = whole + path if value.dtype.is_floating else tf.round(whole)
            gathered.append(tf.ensure_shape(tf.cast(result, value.dtype), [None, *value.shape[1:]]))
        return gathered


def _factor(rule: Rule, share: Share, replicas: int, dtype: Any) -> Tensor:
    """The value for the whole batch is the sum of each replica's value times this."""
    copies = tf.cast(share.copies, dtype)
    if rule is Rule.SUM:
        return 1 / copies
    weight = tf.math.divide_no_nan(tf.cast(share.rows, dtype), tf.cast(share.total, dtype)) / copies
    return weight * replicas if rule is Rule.SCALED_MEAN else weight
