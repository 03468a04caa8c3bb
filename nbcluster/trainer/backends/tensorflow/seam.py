"""TensorFlow's side of `trainer/keras/seam.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from nbcluster.keras_compat import Trainer, allow_jit_under_a_strategy, array_slicing, of_backend
from nbcluster.shipping.kinds import hooks
from nbcluster.trainer.backends.tensorflow import own_loops
from nbcluster.trainer.backends.tensorflow.context import Context
from nbcluster.trainer.backends.tensorflow.py_datasets import PyDatasetSource
from nbcluster.trainer.backends.tensorflow.step_function import StepFunction
from nbcluster.trainer.core.overrides import override
from nbcluster.trainer.keras import overrides, replicas
from nbcluster.trainer.keras.arrays import is_numeric_array, numeric_column
from nbcluster.trainer.keras.seam import OF_A_GENERATOR, Batch, Reading
from nbcluster.trainer.keras.stepper import Stepper
from nbcluster.trainer.tf_io import batches
from nbcluster.trainer.tf_io.pipelines import DatasetSource
from nbcluster.trainer.tf_io.pushdown import graph_stages, shared_state
from nbcluster.trainer.tf_io.pushdown.source import SplitSource
from nbcluster.trainer.tf_io.tensors import copies

_trainer = of_backend("trainer")


class Seam(Context):
    has_own_statistics = True
    whole_input = staticmethod(own_loops.undistributed)
    batch = staticmethod(batches.batch_of)

    def install(self) -> None:
        overrides.install(self)
        shared_state.install()
        graph_stages.install()
        override(Trainer, "_make_function", lambda _, model, step: Stepper(self, model, step))
        # As with no strategy. Keras's own fails on several workers, and without a `call`.
        override(Trainer, "_maybe_symbolic_build", lambda _, model, **batch: None)
        # XLA compiles the step on either side of the collective.
        allow_jit_under_a_strategy()

    def can_take_turns(self, model: Any) -> bool:
        return bool(tf.distribute.in_cross_replica_context())

    def build(self, model: Any, first: Callable[[], Batch]) -> None:
        """The first step does."""

    def source(self, adapter: Any, reading: Reading) -> DatasetSource:
        self.variables.leave_to_input(hooks.variables(dataset := adapter.get_tf_dataset()))
        if self.gang.ranks == 1 or reading.share is None:
            return DatasetSource(dataset, length=adapter.num_batches)
        if hasattr(adapter, "py_dataset"):
            return PyDatasetSource(adapter, dataset, self.gang, reading)
        if hasattr(adapter, "generator"):
            return DatasetSource(dataset, OF_A_GENERATOR)
        return SplitSource(dataset, self.gang, reading, self.cell.outbox.notice)

    def begin_pass(self, adapter: Any, *, is_read: bool) -> None:
        """Only on PyTorch does it draw any."""

    def column(self, array: Any) -> Callable[[np.ndarray], Any]:
        if is_numeric_array(array):
            column = numeric_column(array)
            return lambda rows: tf.constant(column(rows))
        converted = array_slicing.convert_to_sliceable(array, target_backend="tensorflow")
        if isinstance(converted, array_slicing.TensorflowSparseWrapper):
            return partial(array_slicing.slice_tensorflow_sparse_wrapper, converted)
        if is_numeric_array(converted):
            return self.column(converted)
        tensor = converted if tf.is_tensor(converted) else tf.convert_to_tensor(converted)
        return partial(tf.gather, tensor)

    def set_mode(self, model: Any, *, training: bool) -> None:
        """Only PyTorch has one."""

    def step_function(self, model: Any, function: Callable[[Any], Any]) -> StepFunction:
        level = partial(replicas.average_moving_statistics, self, model)
        return StepFunction(self, model, function, level)

    def predict_function(self, model: Any) -> Callable[[list[Any]], Any]:
        """Keras's goes through the strategy, and would gather every replica's copy of the batch."""
        step = tf.autograph.experimental.do_not_convert(model.predict_step)
        if not model.run_eagerly:
            step = tf.function(step, reduce_retracing=True, jit_compile=model.jit_compile or None)

        def predict_function(data: list[Any]) -> Any:
            outputs = list(map(step, data))
            if len(outputs) == 1:
                return outputs[0]
            return keras.tree.map_structure(lambda *parts: _trainer.concat(list(parts)), *outputs)

        return predict_function

    def concatenate(self, outputs: Sequence[Any]) -> Any:
        whole = _trainer.potentially_ragged_concat(list(outputs))
        return _trainer.convert_to_np_if_not_ragged(whole)

    def read(self, variable: Any) -> list[np.ndarray]:
        return [np.asarray(copy.numpy()) for copy in copies(variable)]

    def write(self, variable: Any, values: Sequence[np.ndarray]) -> None:
        for index, copy in enumerate(copies(variable)):
            copy.assign(values[index % len(values)])

    def own_variables(self, value: Any) -> list[Any] | None:
        if issubclass(type(value), tf.random.Generator):
            return [value.state]
        return [value] if issubclass(type(value), tf.Variable) else None
