"""Keras's models on their way to a notebook with another back end: as `.keras` files."""

import json
import pickle
import re
import tempfile
import warnings
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import keras

from nbcluster.keras_compat import BACKEND, KerasSaveable
from nbcluster.protocol.errors import ClusterWarning
from nbcluster.shipping.functions import Reduction


def reduce(value: Any, namespace: Mapping[str, Any]) -> Reduction | None:
    kind = type(value)
    if issubclass(kind, keras.Model):
        with tempfile.TemporaryDirectory() as folder:
            value.save(path := Path(folder, "model.keras"))
            data = path.read_bytes()
        words = re.findall(
            r"\w+", json.dumps(keras.saving.serialize_keras_object(value), default=str)
        )
        own = {word: namespace[word] for word in words if _is_code(namespace.get(word))}
        return _model, (data, own, value.name)
    if issubclass(kind, KerasSaveable | keras.Variable):
        raise pickle.PicklingError("only a whole model can change its back end")
    return None


def _is_code(value: object) -> bool:
    return hasattr(value, "__qualname__") and getattr(value, "__module__", "") == "__main__"


def _optimizers() -> dict[str, type]:
    """A file from PyTorch names subclasses of these that work only there."""
    return {name: kind for name, kind in vars(keras.optimizers).items() if isinstance(kind, type)}


def _model(data: bytes, own: dict[str, Any], name: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.keras")).write_bytes(data)
        try:
            return keras.saving.load_model(path, _optimizers() | own, safe_mode=False)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error)[-200:].strip()}"
    stem = re.sub(r"\W", "_", name)
    kept = next(path for n in count(1) if not (path := Path(f"{stem}-{n}.keras")).exists())
    kept.write_bytes(data)
    message = f"Keras on {BACKEND} cannot load the model {name} ({cause}). It is in {kept}."
    warnings.warn(message, ClusterWarning, stacklevel=1)
    return kept
