"""A package for each framework. Importing one changes nothing: making its `Backend` does."""

from importlib import import_module

from nbcluster.protocol.spec import Framework
from nbcluster.trainer.backend import Backend

_MODULES: dict[Framework, str] = {
    "tensorflow": "tensorflow.backend",
    "tpu": "tensorflow.tpu",
    "torch": "torch.backend",
    "none": "plain.backend",
}


def load(framework: Framework) -> Backend:
    if framework == "tensorflow":
        versions = import_module(f"{__name__}.tensorflow.versions")
        if reason := versions.why_unfit():
            refusal: Backend = versions.Refusal(reason)
            return refusal
    backend: Backend = import_module(f"{__name__}.{_MODULES[framework]}").Backend()
    return backend
