"""Refusing to load the overrides into versions that they were not tested with."""

import sys

import keras
import tensorflow as tf

from nbcluster.protocol.tested import TESTED


def require_tested_versions() -> None:
    for package in (tf, keras):
        name, tested = package.__name__, TESTED[package.__name__]
        if not package.__version__.startswith(f"{tested}."):
            sys.exit(
                f"This worker has {name} {package.__version__}, but nbcluster is tested only with "
                f"{tested}, and another version could train wrongly without a sign. Install it "
                f"there: pip install '{name}=={tested}.*'"
            )
