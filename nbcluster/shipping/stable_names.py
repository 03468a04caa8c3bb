"""The names under which pickles refer to our own functions and classes.

A stored checkpoint must open in every later release, so it names none of our modules. When one of
these moves or is renamed, change the right side here. A stored name is never changed or removed.
"""

import io
import pickle
from importlib import import_module
from types import FunctionType
from typing import Any

_HOMES = {
    "incell": {"epochs": "epochs", "rank": "rank", "world size": "world_size"},
    "protocol.errors": {"cluster error": "ClusterError", "cluster warning": "ClusterWarning"},
    "protocol.events": {"progress": "Progress", "time split": "TimeSplit"},
    "shipping.functions": {
        "attributes": "_set_attributes",
        "cell": "_cell",
        "code": "_code",
        "function": "_function",
        "module globals": "_module_globals",
    },
    "shipping.remote_values": {"remote origin": "Origin", "remote value": "_arrive"},
    "shipping.kinds": {
        "closed file": "_closed_file",
        "instance state": "_refill_instance",
        "replace attributes": "replace_attributes",
    },
    "shipping.kinds.datasets": {
        "dataset": "_dataset",
        "dataset generator": "_generator_state",
        "dataset graph": "Graph",
    },
    "shipping.kinds.huggingface": {
        "accelerate gradient state": "_gradient_state",
        "accelerate optimizer": "_refill_optimizer",
        "accelerate state": "_process_state",
        "training arguments": "_refill_arguments",
    },
    "shipping.kinds.jax": {"jax donated": "_donated", "jax key": "_key"},
    "shipping.kinds.jax_shards": {
        "jax array": "from_pieces",
        "jax mesh": "mesh_here",
        "jax mesh of one": "mesh_of_one",
        "jax no mesh": "no_mesh",
    },
    "shipping.kinds.keras": {
        "keras by variable": "_by_key",
        "keras empty": "_empty",
        "keras object": "_shell",
        "keras tracked": "_fill_tracked",
        "keras tracker": "_fill_tracker",
        "keras variable options": "_options",
    },
    "shipping.kinds.keras_files": {"keras file": "_model"},
    "shipping.kinds.tensorflow": {
        "tf checkpoint": "_checkpoint",
        "tf function": "_function",
        "tf list": "_empty_list_wrapper",
        "tf nothing": "_nothing",
        "tf proxy": "_proxy",
        "tf same": "_same",
        "tf strategy": "_this_strategy",
        "tf table": "_table",
        "tf tensor": "_tensor",
        "tf variable": "_variable",
        "tf writer": "_writer",
    },
    "shipping.kinds.torch": {
        "torch empty": "_empty",
        "torch module": "_refill_module",
        "torch optimizer": "_refill_optimizer",
        "torch own sampler": "_fill_own_sampler",
        "torch same": "_same",
        "torch sampler": "_refill_sampler",
    },
    "shipping.kinds.torch_shards": {
        "torch no mesh": "no_mesh",
        "torch shard": "from_checkpoint",
        "torch sharded tensor": "_tensor",
        "torch whole tensor": "from_pieces",
    },
    "shipping.kinds.torch_tensors": {
        "torch default generator": "_default_generator",
        "torch device": "device_here",
        "torch extras": "_set_extras",
        "torch generator": "_generator",
        "torch storage": "_storage",
        "torch tensor": "_tensor",
        "torch typed storage": "_typed_storage",
    },
    "trainer.keras.epoch_iterator": {"place in the input": "Place"},
    "trainer.keras.resuming": {"fit state": "FitState"},
}
PLACES = {
    name: (f"nbcluster.{module}", attribute)
    for module, attributes in _HOMES.items()
    for name, attribute in attributes.items()
}
_NAMES = {place: name for name, place in PLACES.items()}
_LIBRARIES = {"dataset": "tensorflow", "tf": "tensorflow", "torch": "torch"}
_NAMED = (FunctionType, type)


def name_of(value: Any) -> str | None:
    if issubclass(type(value), _NAMED):
        return _NAMES.get((value.__module__, value.__qualname__))
    return None


def find(name: str) -> Any:
    module, attribute = PLACES[name]
    if library := _LIBRARIES.get(name.partition(" ")[0]):
        # What a trainer does on its import needs our module whole, and not half imported.
        import_module(library)
    return getattr(import_module(module), attribute)


class _Pickler(pickle.Pickler):
    persistent_id = staticmethod(name_of)


class _Unpickler(pickle.Unpickler):
    persistent_load = staticmethod(find)


def dumps(value: object) -> bytes:
    _Pickler(stream := io.BytesIO(), protocol=5).dump(value)
    return stream.getvalue()


def loads(data: bytes | bytearray | memoryview) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
