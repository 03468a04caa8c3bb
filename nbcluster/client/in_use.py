"""What the notebook trains with, found without importing it."""

import json
import os
import re
import sys
from pathlib import Path

from nbcluster.protocol.spec import FRAMEWORK_MODULES, Framework, framework_of_keras

# TensorFlow loads JAX by itself.
_IN_ORDER: tuple[Framework, ...] = ("tensorflow", "jax", "torch")
# An assignment or `%env`, outside any branch.
_CHOICE = re.compile(
    r"""(?m)^(?:(?:os\.)?environ\[["']KERAS_BACKEND["']\] *= *["']|%env +KERAS_BACKEND[= ]+)(\w+)"""
)


def keras_backend() -> str:
    """The notebook's, found as Keras would find it, since an import takes seconds."""
    if config := sys.modules.get("keras.src.backend.config"):
        return str(config.backend())
    if named := os.environ.get("KERAS_BACKEND"):
        return named
    file = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json")
    try:
        return str(json.loads(file.expanduser().read_bytes())["backend"])
    except (OSError, RuntimeError, ValueError, LookupError, TypeError):
        return "tensorflow"


def adopt_backend(source: str) -> None:
    """Keras's examples begin by choosing one. In a plain cell, that would hold for the notebook."""
    if "keras" not in sys.modules and (chosen := _CHOICE.search(source)):
        os.environ["KERAS_BACKEND"] = chosen[1]


def modules_in_use() -> list[str]:
    """The framework comes first. Until the notebook has loaded one, it is Keras's back end."""
    loaded = [] if "keras" in sys.modules else [name for name in _IN_ORDER if name in sys.modules]
    return FRAMEWORK_MODULES[loaded[0] if loaded else framework_of_keras(keras_backend())]
