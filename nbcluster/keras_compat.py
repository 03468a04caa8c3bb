"""All that nbcluster takes from `keras.src`, and the place for any difference between versions.

The notebook's side needs it as well as the trainer's. It loads nothing of any one back end.
"""

from importlib import import_module
from typing import Any

import keras
from keras.src.backend.common import global_state, masking
from keras.src.losses import loss
from keras.src.ops.function import Function, make_node_key
from keras.src.ops.node import Node
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from keras.src.saving import object_registration
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers import data_adapters
from keras.src.trainers import trainer as base_trainer
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils import file_utils, python_utils, rng_utils, tracking
from keras.src.utils.traceback_utils import filter_traceback


def of_backend(module: str) -> Any:
    """A module of the back end in use, such as its `trainer`."""
    return import_module(f"keras.src.backend.{keras.backend.backend()}.{module}")


# It has `fit` and `train_step`.
Trainer = of_backend("trainer").Trainer
