"""The run's strategy: TensorFlow's own, with variables that never communicate by themselves.

Every replica applies the same summed gradient to its own copy of a variable, so the copies stay
equal with no collective on creating, reading or assigning one.
"""

import functools
import random
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute import (
    distribute_lib,
    distribute_utils,
    mirrored_strategy,
)

from nbcluster.keras_compat import VARIABLE_OPTIONS, of_backend
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.gang import STOCK_COLLECTIVE
from nbcluster.trainer.backends.tensorflow.own_loops import OwnLoops
from nbcluster.trainer.backends.tensorflow.randomness import Randomness
from nbcluster.trainer.core.overrides import override

_STOCK = (tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy)
_NO_COLLECTIVE = {
    "aggregation": tf.VariableAggregation.NONE,
    "synchronization": tf.VariableSynchronization.AUTO,
}


class _Extended:
    context: Context
    own_loops: OwnLoops
    randomness: Randomness
    worker_devices: tuple[str, ...]
    _container_strategy: Any

    def _create_variable(self, next_creator: Any, **kwargs: Any) -> Any:
        aggregates = kwargs.get("aggregation") not in (None, tf.VariableAggregation.NONE)
        if len(self.worker_devices) > 1 or aggregates:
            # The later copies start from the first, which a trace could not lift out by itself.
            with tf.init_scope() if callable(kwargs["initial_value"]) else nullcontext():
                variable = super()._create_variable(next_creator, **kwargs)  # type: ignore[misc]
            return self.context.variables.track(variable)
        # A plain variable works wherever it would in the notebook, in `strategy.run` or not.
        kwargs.pop("colocate_with", None)
        with tf.device(self.worker_devices[0]):
            return self.context.variables.track(
                next_creator(**kwargs | {"distribute_strategy": None})
            )

    def _get_variable_creator_initial_value(self, *args: Any, **kwargs: Any) -> Any:
        # No broadcast: ranks draw the same values, and one rank alone may make a variable.
        method = mirrored_strategy.MirroredExtended._get_variable_creator_initial_value
        return method(self, *args, **kwargs)

    def variable_created_in_scope(self, variable: Any) -> bool:
        return (
            len(self.worker_devices) == 1
            or variable._distribute_strategy is self.context.gang.strategy
        )

    def _validate_colocate_with_variable(self, variable: Any) -> None:
        """Every variable is on all of the rank's devices."""

    def _update(self, variable: Any, function: Any, args: Any, kwargs: Any, group: bool) -> Any:
        if distribute_utils.is_distributed_variable(variable):
            return super()._update(variable, function, args, kwargs, group)  # type: ignore[misc]
        args, kwargs = distribute_utils.select_replica(0, (args, kwargs))
        with distribute_lib.UpdateContext(0):
            result = function(variable, *args, **kwargs)
        return result if group else (result,)

    def _call_for_each_replica(self, function: Any, args: Any, kwargs: Any) -> Any:
        if len(self.worker_devices) > 1:
            return super()._call_for_each_replica(function, args, kwargs)  # type: ignore[misc]
        # One replica needs no thread of its own, which would lose Keras's per-thread settings.
        args, kwargs = distribute_utils.select_replica(0, (args, kwargs))
        with (
            tf.device(self.worker_devices[0]),
            _Replica(self._container_strategy(), self.context.gang.rank),
        ):
            return function(*args, **kwargs)

    def _experimental_distribute_dataset(self, dataset: Any, options: Any) -> Any:
        return self.own_loops.distribute(dataset)

    def _distribute_datasets_from_function(self, function: Any, options: Any) -> Any:
        """A loop of one's own gets each replica's pipeline. `fit` shares out one process's."""
        before = self.randomness.save(), random.getstate(), np.random.get_state()

        @functools.cache
        def make_whole() -> Any:
            now = self.randomness.save(), random.getstate(), np.random.get_state()
            self._rewind(*before)
            try:
                return function(tf.distribute.InputContext())
            finally:
                self._rewind(*now)

        dataset = super()._distribute_datasets_from_function(function, options)  # type: ignore[misc]
        dataset.make_whole = make_whole
        return dataset

    def _rewind(self, ours: Any, pythons: Any, numpys: Any) -> None:
        self.randomness.load(ours)
        random.setstate(pythons)
        np.random.set_state(numpys)

    def _noted(self) -> Any:
        self.context.gang.stock_calls += 1
        is_first = (
            tf.distribute.in_cross_replica_context() or self.context.gang.local_replica() == 0
        )
        noted = [self.context.gang.note_collective(STOCK_COLLECTIVE)] if is_first else []
        return tf.control_dependencies(noted)

    def _reduce_to(self, *args: Any, **kwargs: Any) -> Any:
        with self._noted():
            return super()._reduce_to(*args, **kwargs)  # type: ignore[misc]

    def _gather_to_implementation(self, *args: Any, **kwargs: Any) -> Any:
        with self._noted():
            return super()._gather_to_implementation(*args, **kwargs)  # type: ignore[misc]

    def _replica_ctx_all_reduce(self, *args: Any, **kwargs: Any) -> Any:
        with self._noted():
            return super()._replica_ctx_all_reduce(*args, **kwargs)  # type: ignore[misc]


class _Replica(tf.distribute.ReplicaContext):
    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(self.strategy.extended.worker_devices)


class _Strategy:
    extended: Any

    @property
    def num_replicas_in_sync(self) -> int:
        # A step that has the whole batch must compute what one process would.
        step = self.extended.context.step
        return 1 if step and step.plan.whole else int(self.extended._num_replicas_in_sync)

    @autograph.autograph_artifact
    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        converted = autograph.tf_convert(fn, ag_ctx.control_status_ctx(), convert_by_default=False)
        return self.extended.own_loops.run(fn, converted, tuple(args), kwargs or {})


def adopt(context: Context, own_loops: OwnLoops, randomness: Randomness) -> None:
    """Mix our behaviour into a strategy that TensorFlow has built. It keeps its class name."""
    strategy = context.gang.strategy
    for target, mixin in ((strategy, _Strategy), (strategy.extended, _Extended)):
        stock = type(target)
        target.__class__ = type(stock.__name__, (mixin, stock), {"__module__": stock.__module__})
    strategy.extended.context, strategy.extended.own_loops = context, own_loops
    strategy.extended.randomness = randomness
    # In a cell, making a strategy gives the run's. A second one in its scope would crash.
    for stock in (*_STOCK, tf.distribute.experimental.MultiWorkerMirroredStrategy):
        stock.__new__ = staticmethod(
            lambda *_, **__: strategy if context.running else tf.distribute.get_strategy()
        )
        stock.__init__ = lambda *_, **__: None


def install() -> None:
    # Metrics and moving averages are combined by the step, not by a collective for each variable.
    variable = of_backend("ops.core").Variable
    for name in VARIABLE_OPTIONS:
        override(variable, f"_map_{name}", lambda *_, name=name: _NO_COLLECTIVE[name])
    override(tf.compat.v1, "reset_default_graph", _keep_the_scope)


def _keep_the_scope(original: Any) -> None:
    """`clear_session` calls this, and the strategy's scope is recorded on the default graph."""
    if not tf.distribute.has_strategy():
        original()
