"""Carrying over what `keras.saving.register_keras_serializable` has recorded."""

import sys
from importlib import import_module
from typing import Any

from nbcluster.shipping.packing import Packer

_LOOK_UP_BY_NAME = {"load_model", "from_config", "model_from_json", "deserialize_keras_object"}


def _keras_kinds() -> Any:
    return import_module("nbcluster.shipping.kinds.keras")


def add_registrations(packer: Packer) -> None:
    """For the objects in the parcel, or for all if its code may look one up by name."""
    if "keras" not in sys.modules:
        return
    loads_models = bool(packer.attributes_read & _LOOK_UP_BY_NAME)
    for name, value in _keras_kinds().registered_objects().items():
        is_the_users = getattr(value, "__module__", "") == "__main__"
        if id(value) in packer.anchors or (loads_models and is_the_users):
            packer.add("register", name, value)


def register(name: str, value: object) -> None:
    _keras_kinds().register(name, value)
