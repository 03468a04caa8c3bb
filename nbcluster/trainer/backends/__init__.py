"""A package for each framework. Importing one changes nothing: making its `Backend` does."""

import sys
from importlib import import_module

from nbcluster.protocol.spec import Framework
from nbcluster.protocol.tested import TESTED
from nbcluster.trainer.backend import Backend

_MODULES: dict[Framework, str] = {
    "tensorflow": "tensorflow.backend",
    "tpu": "tensorflow.tpu",
    "torch": "torch.backend",
}


def load(framework: Framework) -> Backend:
    for name, tested in TESTED.items() if framework == "tensorflow" else ():
        if not (version := import_module(name).__version__).startswith(f"{tested}."):
            sys.exit(
                f"This worker has {name} {version}, but nbcluster is tested only with {tested}, "
                "and another version could train wrongly without a sign. Install it there: "
                f"pip install '{name}=={tested}.*'"
            )
    backend: Backend = import_module(f"{__name__}.{_MODULES[framework]}").Backend()
    return backend
