"""All that nbcluster takes from `keras.src`, and every difference between versions.

The notebook's side needs it as well as the trainer's. It loads nothing of any one back end.
TensorFlow itself has no difference that matters to us, from the oldest version to the newest.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import keras
import numpy as np

from nbcluster.protocol import tested
from nbcluster.protocol.errors import ClusterError

VERSION = tested.series(keras.__version__)

if _too_old := tested.too_old("keras", keras.__version__):
    raise ClusterError(
        f"This Python has {_too_old}. Run `{tested.upgrade('keras')}`, and restart it."
    )
try:
    from keras.src.backend.common import global_state, masking
    from keras.src.losses import loss
    from keras.src.ops.function import Function, make_node_key
    from keras.src.ops.node import Node
    from keras.src.optimizers.base_optimizer import BaseOptimizer
    from keras.src.random import seed_generator
    from keras.src.saving import object_registration, saving_lib
    from keras.src.saving.keras_saveable import KerasSaveable
    from keras.src.trainers import data_adapters, epoch_iterator
    from keras.src.trainers import trainer as base_trainer
    from keras.src.trainers.data_adapters import array_slicing
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
    from keras.src.utils import file_utils, python_utils, tracking
    from keras.src.utils.traceback_utils import filter_traceback
except ImportError as error:
    raise ClusterError(
        f"Keras {keras.__version__} lacks a part that nbcluster uses ({error}). Upgrade nbcluster, "
        f"or run `pip install 'keras=={tested.spelled(tested.NEWEST['keras'])}.*'`."
    ) from None

BACKEND: str = keras.backend.backend()


def of_backend(module: str) -> Any:
    """A module of the back end in use, such as its `trainer`, by its name in the newest Keras."""
    if VERSION < (3, 16):
        module = module.removeprefix("ops.")
    return import_module(f"keras.src.backend.{BACKEND}.{module}")


# It has `fit` and `train_step`.
Trainer = import_module("keras.src.models.model").Trainer


# Loops


def max_epochs() -> int | None:
    most: int | None = keras.config.max_epochs() if VERSION >= (3, 10) else None
    return most


class EpochIterator(epoch_iterator.EpochIterator):
    def __next__(self) -> tuple[int, int, Any]:
        """An execution's first and last step, and the iterator from which it takes its batches."""
        begin, *_, batches = next(self._epoch_iterator)
        return begin, begin + self.steps_per_execution - 1, batches


# Whether building a model from its input's first batch also calls the input's `on_epoch_begin`.
PEEK_BEGINS_AN_EPOCH = VERSION < (3, 16) or BACKEND != "jax"


# Whether arrays are shuffled by the epoch's number alone. On TensorFlow, 3.16 repeats one order.
SHUFFLES_BY_EPOCH = VERSION >= (3, 16) and BACKEND != "tensorflow"


def shuffled_rows(adapter: Any) -> Iterator[np.ndarray]:
    """The numbers of each batch's rows, as Keras would take them from its arrays in this epoch."""
    numbering = copy.copy(adapter)
    numbering._inputs = np.arange(adapter._num_samples)
    if BACKEND == "torch":
        return map(np.array, numbering.get_torch_dataloader().batch_sampler)
    return map(np.array, numbering.get_numpy_iterator())


def step_for_callbacks(begin: int, end: int) -> int:
    """The number that a batch's end is given, under `steps_per_execution`."""
    return end if VERSION >= (3, 11) else begin


# A step is traced for the input's declared shapes, where the batch's size may be None, and not for
# the first batch's. That shows: each output's logged loss is weighted by the size, if it is known.
TRACES_DECLARED_SHAPES = VERSION < (3, 16)


def allow_jit_under_a_strategy() -> None:
    if VERSION >= (3, 16):
        base_trainer._uses_multi_replica_tf_distribute = lambda model: False


# Before, the TensorBoard callback did so whatever its `update_freq`.
TENSORBOARD_WRITES_EACH_BATCH = VERSION < (3, 16)


def set_tensorboard_writers(create: Callable[[str], Any]) -> None:
    """The TensorBoard callback then gets each of its writers from `create(folder)`."""
    callback = keras.callbacks.TensorBoard
    if VERSION >= (3, 16):
        callback._create_writer = lambda self, folder: create(folder)
        return

    def writer(split: str) -> property:
        def get(self: Any) -> Any:
            if split not in self._writers:
                self._writers[split] = create(getattr(self, f"_{split}_dir"))
            return self._writers[split]

        return property(get)

    callback._train_writer, callback._val_writer = writer("train"), writer("val")


def is_built(model: Any) -> bool:
    return all(layer.built for layer in model._flatten_layers())


def needs_building(model: Any, *, with_optimizer: bool = True) -> bool:
    optimizer = model.optimizer if with_optimizer else None
    parts = (model._compile_metrics, model._compile_loss, optimizer)
    return not (is_built(model) and all(part.built for part in parts if part is not None))


# JAX


def uses_nnx() -> bool:
    return VERSION >= (3, 11) and bool(keras.config.is_nnx_enabled())


def x64_mode() -> str | None:
    return keras.config.x64_mode() if VERSION >= (3, 16) and BACKEND == "jax" else None


def leave_jax_placement_to_us() -> None:
    """`train_on_batch` would take its batch for this process's part of a larger one."""
    name = "_data_to_jax_arrays_on_devices" if VERSION >= (3, 16) else "_distribute_data"
    setattr(of_backend("trainer"), name, lambda data, *layouts, **options: data)
    if hasattr(Trainer, "_enforce_jax_state_sharding"):
        Trainer._enforce_jax_state_sharding = _unconstrained


def _unconstrained(
    model: Any,
    trainable_variables: Any = None,
    non_trainable_variables: Any = None,
    optimizer_variables: Any = None,
    metrics_variables: Any = None,
) -> tuple[Any, ...]:
    return trainable_variables, non_trainable_variables, optimizer_variables, metrics_variables


# Layers

# Before, an activity regularizer's loss was a sum over the batch.
ACTIVITY_LOSS_IS_A_MEAN = VERSION >= (3, 14)
# They choose their operations with Python's generator, anew for each replica that is traced.
LAYERS_THAT_DRAW_WHEN_TRACED = (
    *["RandAugment"] * (VERSION < (3, 11)),
    *["AugMix"] * (VERSION < (3, 16)),
)


# Variables and optimizers

# How a variable acts under a strategy. For each there is a method, `Variable._map_NAME`.
VARIABLE_OPTIONS = ("aggregation", *["synchronization"] * (VERSION >= (3, 10)))
# An optimizer's dicts and sets whose keys name variables.
KEYED_BY_VARIABLE = (
    "_trainable_variables_indices",
    "_exclude_from_weight_decay",
    "_weight_decay_by_var_key" if VERSION >= (3, 16) else "_exclude_from_weight_decay_cache",
)
TRACKED_CONTAINERS = (
    *(tracking.TrackedList, tracking.TrackedDict, tracking.TrackedSet),
    *([tracking.TrackedOrderedDict] if VERSION >= (3, 14) else []),
)


def iterations(optimizer: Any) -> Any:
    """At first, a LossScaleOptimizer left the counting to the one inside it."""
    counter = getattr(optimizer, "inner_optimizer", optimizer) if VERSION < (3, 9) else optimizer
    return getattr(counter, "iterations", 0)


def keep_optimizers_off_the_strategy() -> None:
    """Remove the methods of TensorFlow's optimizer that exist only to go through its strategy."""
    optimizer = of_backend("optimizer").TFOptimizer
    del optimizer.add_variable_from_reference, optimizer._apply_weight_decay
    del optimizer._backend_update_step, optimizer._backend_increment_gradient_accumulators
    del optimizer._overwrite_model_variables_with_average_value
    if VERSION >= (3, 16):
        del optimizer._backend_maybe_overwrite_model_variables
        return

    def use_weight_decay(self: Any, variable: Any) -> Any:
        """Exclusions are matched against TensorFlow's name, which has the layer's in it."""
        inner = variable.value if isinstance(variable, keras.Variable) else variable
        return BaseOptimizer._use_weight_decay(self, inner)

    optimizer._use_weight_decay = use_weight_decay


def save_weights(model: Any, path: Path, without: list[Any]) -> None:
    for kind in ("Layer", "Functional", "Sequential"):
        # Keras caches this under another name than it looks for, and so makes it for each layer.
        names = saving_lib.get_attr_skipset(kind)
        global_state.set_global_attribute(f"saving_attr_skiplist_{kind}", names)
    # They are about Keras's own code, and the cell has not asked for this.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        saving_lib.save_weights_only(model, path, objects_to_skip=without)


# Random state. Both are keys of `global_state`.

GLOBAL_SEED, GLOBAL_SEED_GENERATOR = "global_random_seed", "global_seed_generator"


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` was last given."""
    seed: int | None = global_state.get_global_attribute(GLOBAL_SEED)
    context = sys.modules.get("tensorflow.python.eager.context")
    if VERSION < (3, 10):
        # It keeps no record, but it seeds NumPy, and TensorFlow if there is one.
        is_seeded = np.random.mtrand.get_bit_generator().seed_seq is None
        seed = (context.global_seed() if context else 0) if is_seeded else None
    return seed
