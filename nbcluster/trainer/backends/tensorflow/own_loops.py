"""Hand-written loops: `experimental_distribute_dataset` and `strategy.run`."""

import contextlib
from types import FunctionType
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops, iterator_ops
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.distribute.values import PerReplica

from nbcluster.shipping.kinds import hooks
from nbcluster.trainer.backends.tensorflow import split_check
from nbcluster.trainer.backends.tensorflow.bucket import place_rows
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.gang import Gang
from nbcluster.trainer.backends.tensorflow.replica_step import own_step
from nbcluster.trainer.backends.tensorflow.step import Step
from nbcluster.trainer.keras.splitting.plan import Plan, Rule, Share
from nbcluster.trainer.keras.splitting.step import Observer
from nbcluster.trainer.keras.splitting.verdict import Verdict, sample_size
from nbcluster.trainer.tf_io.batches import (
    batch_of,
    in_order,
    map_leaves,
    row_count,
    rows_of,
    take_rows,
)


class _SharedDataset(dataset_ops._VariantDataset):
    """Each replica's rows of every batch. All ranks have as many batches, so none need vote."""

    def __init__(self, whole: Any, loops: "OwnLoops") -> None:
        # It also travels back in place of this dataset.
        self._whole, self._loops = whole, loops

        @tf.autograph.experimental.do_not_convert
        def parts(*element: Any) -> Any:
            batch = tf.nest.pack_sequence_as(whole.element_spec, tf.nest.flatten(element))
            return map_leaves(lambda leaf: _own_rows(leaf, loops.context.gang), batch)

        self._parts = in_order(whole.map(parts))
        super().__init__(self._parts._variant_tensor, self._parts.element_spec)
        self._options_attr = self._parts._options_attr

    def __iter__(self) -> Any:
        self._loops.latest = None
        if not tf.executing_eagerly():
            return super().__iter__()
        (iterator := _Iterator(self))._loops = self._loops
        return iterator


class _Iterator(iterator_ops.OwnedIterator):
    _loops: "OwnLoops | None" = None

    def __next__(self) -> Any:
        element = super().__next__()
        if self._loops:
            self._loops.latest = element if tf.executing_eagerly() else None
        return element


def _own_rows(leaf: Any, gang: Gang) -> Any:
    if leaf.shape.rank == 0:
        return leaf
    replicas = gang.own_replicas
    parts = [take_rows(leaf, *rows_of(r, gang.replicas, row_count(leaf))) for r in replicas]
    return PerReplica(parts) if len(parts) > 1 else parts[0]


def undistributed(data: Any) -> Any:
    if isinstance(data, tf.distribute.DistributedDataset) and hasattr(data, "make_whole"):
        return data.make_whole()
    return data._whole if isinstance(data, _SharedDataset) else data


class OwnLoops:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.forget()

    def forget(self) -> None:
        """Equal code in a later cell may find another loss in its globals."""
        self._plans: dict[Any, Plan] = {}
        # This rank's part of the batch that a loop has just drawn, for the split check.
        self.latest: Any = None

    def distribute(self, dataset: Any) -> Any:
        self.context.variables.leave_to_input(hooks.variables(dataset))
        return _SharedDataset(dataset, self)

    def run(self, function: Any, converted: Any, args: Any, kwargs: Any) -> Any:
        gang = self.context.gang
        extended = gang.strategy.extended
        with gang.strategy.scope():
            if gang.replicas == 1:
                return extended.call_for_each_replica(converted, args, kwargs)
            plan = self._plan_for(function, (args, kwargs))

            @tf.autograph.experimental.do_not_convert
            def on_replica(*args: Any, **kwargs: Any) -> Any:
                step: Step = Step(gang, plan, lambda: _share(step, (args, kwargs)))
                return own_step(self.context, step, lambda: converted(*args, **kwargs))

            return extended.call_for_each_replica(on_replica, args, kwargs)

    def _plan_for(self, function: Any, arguments: Any) -> Plan:
        key = _kind_of_step(function, arguments)
        if key not in self._plans and not self.context.check_is_running:
            with tf.init_scope():
                self._plans[key] = _examine(self.context, self.latest, function, arguments)
        return self._plans.get(key, Plan(Rule.SUM))


def _batched(arguments: Any) -> list[Any]:
    kinds = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor)
    return [a for a in tf.nest.flatten(arguments) if isinstance(a, kinds) and a.shape.rank]


def _share(step: Step, arguments: Any) -> Share:
    """Replicas tell one another how many rows the first argument has."""
    gang, leaves = step.gang, _batched(arguments)
    replica = gang.replica()
    if not leaves:
        return Share(replica, 1, gang.replicas, 1)
    rows = row_count(leaves[0])
    (counts,) = step.sum_now([place_rows(rows[None], replica, gang.replicas)])
    return Share(tf.reduce_sum(counts[:replica]), rows, tf.reduce_sum(counts), 1)


def _kind_of_step(function: Any, arguments: Any) -> Any:
    """A function defined inside the traced one is new in each trace, but its code is not. The same
    code may be given another loss, so the losses and functions that it can see count too."""
    if not hasattr(function, "__code__"):
        return function
    seen = [*tf.nest.flatten(arguments), *map(function.__globals__.get, function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            seen.append(cell.cell_contents)
    losses = [(type(loss), loss.reduction) for loss in seen if isinstance(loss, keras.Loss)]
    return function.__code__, *losses, *(f.__code__ for f in seen if isinstance(f, FunctionType))


def _examine(context: Context, latest: Any, function: Any, arguments: Any) -> Plan:
    """Check with the loop's latest batch, if the function's tensors are plainly that batch."""
    flat = tf.nest.flatten(distribute_utils.select_replica(0, arguments))
    places = [index for index, leaf in enumerate(flat) if _batched(leaf)]
    gang, latest = context.gang, tf.nest.flatten(latest)
    own = _batched(distribute_utils.select_replica(0, latest))
    is_that_batch = len(own) == len(latest) == len(places) and all(
        isinstance(leaf, tf.Tensor)
        and leaf.dtype.is_numeric
        and leaf.dtype == flat[place].dtype
        and flat[place].shape[1:].is_compatible_with(leaf.shape[1:])
        for leaf, place in zip(own, places, strict=True)
    )
    if not is_that_batch or any(
        tf.is_symbolic_tensor(flat[i]) for i in set(range(len(flat))) - set(places)
    ):
        return Plan(Rule.SUM)
    local = [
        [part.numpy()[:16] for part in gang.strategy.experimental_local_results(leaf)]
        for leaf in latest
    ]
    gathered = gang.gather_objects(local, "split check")
    batch = batch_of(
        [tf.concat([p for rank in gathered for p in rank[i]], 0) for i in range(len(own))]
    )
    rows = sample_size(batch.total, gang.replicas)
    if rows < gang.replicas:
        return Plan(Rule.SUM)

    def trial(plan: Plan, observer: Observer, watcher: split_check.Watcher) -> None:
        def on_replica(index: int) -> None:
            share = Share.of(gang.own_replicas[index], gang.replicas, rows, whole=plan.whole)
            given = dict(
                zip(places, batch.rows(share.start, share.start + share.rows), strict=True)
            )
            leaves = [given.get(place, leaf) for place, leaf in enumerate(flat)]
            args, kwargs = tf.nest.pack_sequence_as(arguments, leaves)
            step = Step(gang, plan, lambda: share, observer=observer)
            with watcher(list(given.values())):
                own_step(context, step, lambda: function(*args, **kwargs))

        gang.each_replica(on_replica)

    verdict = split_check.examine(context, Plan(Rule.SUM), trial, rows)
    _report(context, getattr(function, "__name__", "the step"), verdict)
    return Plan(Rule.SUM) if verdict.cause else verdict.plan


def _report(context: Context, name: str, verdict: Verdict) -> None:
    notice = context.cell.outbox.notice
    if verdict.cause:
        notice(
            f"`{name}` may not train as it would on one machine: {verdict.cause}. Each replica "
            "computes it on its own part of the batch."
        )
    elif any(s.kind == "gradient" and r is Rule.MEAN for s, r in verdict.plan.rules.items()):
        notice(
            f"The loss in `{name}` is a mean over each replica's samples, so its gradients are "
            "averaged, not summed as TensorFlow would. If you already divide by the number of "
            "replicas, use tf.nn.compute_average_loss instead."
        )
