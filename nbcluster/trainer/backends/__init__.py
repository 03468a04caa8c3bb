"""A package for each framework. Importing one changes nothing: making its `Backend` does."""

import os
from importlib import import_module

from nbcluster.protocol.spec import Framework, keras_backend_of
from nbcluster.trainer.backend import Backend

_MODULES: dict[Framework, str] = {
    "tensorflow": "tensorflow.backend",
    "tpu": "tensorflow.tpu",
    "jax": "jax.backend",
    "keras-torch": "keras_torch.backend",
    "torch": "torch.backend",
    "none": "plain.backend",
    "plain": "plain.backend",
}


def load(framework: Framework) -> Backend:
    if keras_backend := keras_backend_of(framework):
        os.environ["KERAS_BACKEND"] = keras_backend
    if framework == "tensorflow":
        versions = import_module(f"{__name__}.tensorflow.versions")
        if reason := versions.why_unfit():
            refusal: Backend = versions.Refusal(reason)
            return refusal
    backend: Backend = import_module(f"{__name__}.{_MODULES[framework]}").Backend()
    return backend
