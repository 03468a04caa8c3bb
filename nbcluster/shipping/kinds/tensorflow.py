"""How TensorFlow's objects travel. Imported only where TensorFlow already is."""

import pickle
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.ops import lookup_ops, summary_ops_v2
from tensorflow.python.trackable import base, data_structures

from nbcluster.shipping.functions import Reduction, is_importable
from nbcluster.shipping.kinds import (
    INSTANCE,
    Kind,
    constant,
    datasets,
    kind_by_pickling,
    portable_attributes,
    replace_attributes,
)


def kind_of_type(cls: type) -> Kind | None:
    if (
        issubclass(cls, tf.Module)
        and kind_by_pickling(cls) is INSTANCE
        and not hasattr(cls, "__setstate__")
    ):
        return Kind(_reduce_module, portable_attributes, replace_attributes)
    return next((kind for match, kind in _KINDS if issubclass(cls, match)), None)


def settings() -> dict[str, Any]:
    return {
        "eager": tf.config.functions_run_eagerly(),
        "deterministic": config.is_op_determinism_enabled(),
        "tf32": config.tensor_float_32_execution_enabled(),
    }


def apply_settings(values: dict[str, Any]) -> None:
    tf.config.run_functions_eagerly(values["eager"])
    (config.enable_op_determinism if values["deterministic"] else config.disable_op_determinism)()
    config.enable_tensor_float_32_execution(values["tf32"])


def random_state() -> Any:
    """The global seed, and the sequence from which unseeded ops take theirs."""
    eager = context.context()
    return None if eager._seed is None else (eager._seed, eager._rng.getstate())


def set_random_state(state: Any) -> None:
    tf.random.set_seed(state[0])
    context.context()._rng.setstate(state[1])


def _reduce_writer(writer: Any) -> Reduction:
    folder = getattr(writer, "nbcluster_folder", None)
    if folder is None:
        raise pickle.PicklingError("it was made before nbcluster was loaded")
    return _writer, (folder.numpy().decode(),)


def _writer(folder: str) -> Any:
    return tf.summary.create_file_writer(folder)


def _checkpoints_children(checkpoint: Any) -> dict[str, Any]:
    """Not its saver, which holds weak references and traces."""
    children = {
        child.name: child.ref for child in checkpoint._unconditional_checkpoint_dependencies
    }
    return children | {"root": getattr(checkpoint, "_root", None) and checkpoint._root()}


def _reduce_checkpoint(checkpoint: Any) -> Reduction:
    return _checkpoint, (type(checkpoint), _checkpoints_children(checkpoint))


def _checkpoint(cls: type, children: dict[str, Any]) -> Any:
    checkpoint = cls(children["root"])
    _refill_checkpoint(checkpoint, children)
    return checkpoint


def _refill_checkpoint(checkpoint: Any, children: dict[str, Any]) -> None:
    for name, child in children.items():
        if name == "save_counter":
            checkpoint.save_counter.assign(child)
        elif name != "root":
            setattr(checkpoint, name, child)


def _reduce_variable(variable: Any) -> Reduction:
    options = {
        "name": variable.name.rpartition(":")[0],
        "dtype": variable.dtype,
        "shape": variable.shape,
        "trainable": variable.trainable,
        "constraint": variable.constraint,
    }
    own = {"aggregation": variable.aggregation, "synchronization": variable.synchronization}
    return _variable, (variable.numpy(), options, getattr(variable, "keras_options", own))


def _variable(value: Any, options: dict[str, Any], distribution: dict[str, Any]) -> Any:
    return tf.Variable(value, **options, **distribution)


def _reduce_function(function: Any) -> Reduction:
    if is_importable(function):
        return function.__qualname__  # type: ignore[no-any-return]
    options = {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
    }
    return _function, (function.python_function, options)


def _function(python_function: Any, options: dict[str, Any]) -> Any:
    return tf.function(python_function, **options)


def _reduce_table(table: Any) -> Reduction:
    is_static = isinstance(table, tf.lookup.StaticHashTable)
    # A table with no entries counts as not yet initialized, and cannot be exported.
    empty = (tf.zeros([0], table.key_dtype), tf.zeros([0], table.value_dtype))
    entries = table.export() if table.size() else empty
    return _table, (is_static, *entries, table._default_value)


class _NoEntries(lookup_ops.TableInitializerBase):
    def initialize(self, table: Any) -> None:
        """TensorFlow's own initializers refuse to be empty."""


def _table(is_static: bool, keys: Any, values: Any, default: Any) -> Any:
    if is_static and not len(keys):
        return tf.lookup.StaticHashTable(_NoEntries(keys.dtype, values.dtype), default)
    if is_static:
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, default)
    table.insert(keys, values)
    return table


def _reduce_tensor(tensor: Any) -> Reduction:
    # `numpy()` would copy. A scalar string has no array to share.
    value = tensor._numpy() if tensor.shape.rank else tensor.numpy()
    return _tensor, (value, tensor.dtype)


def _tensor(value: Any, dtype: Any) -> Any:
    return tf.constant(value, dtype)


def _tensor_strings(tensor: Any) -> list[str]:
    if tensor.dtype != tf.string:
        return []
    return [text.decode(errors="replace") for text in tf.reshape(tensor, [-1]).numpy()]


def _this_strategy() -> Any:
    return tf.distribute.get_strategy()


def _same(value: Any) -> Any:
    return value


def _nothing() -> None:
    return None


def _reduce_list_wrapper(value: Any) -> Reduction:
    return _empty_list_wrapper, (), portable_attributes(value), None, None, replace_attributes


def _reduce_module(module: Any) -> Reduction:
    return (
        object.__new__,
        (type(module),),
        portable_attributes(module),
        None,
        None,
        replace_attributes,
    )


def _reduce_proxy(value: Any) -> Reduction:
    return _proxy, (value.__wrapped__,)


def _proxy(container: Any) -> Any:
    is_dict = isinstance(container, dict)
    return (data_structures._DictWrapper if is_dict else data_structures._TupleWrapper)(container)


def _empty_list_wrapper() -> Any:
    return data_structures.ListWrapper([])


_VARIABLE = Kind(
    _reduce_variable,
    contents=lambda variable: variable.numpy(),
    refill=lambda variable, value: variable.assign(value),
    weight_bytes=lambda variable: (variable.shape.num_elements() or 0) * variable.dtype.size,
)
_DATASET = Kind(
    datasets.reduce_dataset, datasets.passes, datasets.advance, reduce_unread=datasets.reduce_unread
)
_KINDS: list[tuple[Any, Kind]] = [
    (tf.Variable, _VARIABLE),
    (tf.__internal__.EagerTensor, constant(_reduce_tensor, strings=_tensor_strings)),
    # Left on an object by a trace, and of no use outside it.
    (tf.__internal__.SymbolicTensor, Kind(lambda tensor: (_nothing, ()))),
    (tf.__internal__.function.Function, constant(_reduce_function)),
    (tf.data.Dataset, _DATASET),
    (datasets.Graph, Kind(strings=datasets.Graph.strings)),
    (dataset_ops.DatasetV2._GeneratorState, Kind(datasets.reduce_generator_state)),
    # The run's strategy on the way out; the default one on the way back.
    (tf.distribute.Strategy, constant(lambda strategy: (_this_strategy, ()))),
    (tf.distribute.DistributedValues, Kind(lambda value: (_same, (value.values[0],)))),
    (tf.train.Checkpoint, Kind(_reduce_checkpoint, _checkpoints_children, _refill_checkpoint)),
    (tf.train.CheckpointManager, replace(INSTANCE, strings=lambda manager: [manager.directory])),
    (tf.lookup.StaticHashTable, constant(_reduce_table)),
    (tf.lookup.experimental.MutableHashTable, Kind(_reduce_table)),
    (summary_ops_v2._ResourceSummaryWriter, constant(_reduce_writer)),
    # Its own pickling tracks each item, which fails on a layer that is not yet filled.
    (data_structures.ListWrapper, Kind(_reduce_list_wrapper)),
    # Their own pickling gives plain containers, which `tf.train.Checkpoint` then trips over.
    ((data_structures._DictWrapper, data_structures._TupleWrapper), Kind(_reduce_proxy)),
    ((base.TrackableReference, tf.TensorShape, tf.TypeSpec), Kind()),
]
