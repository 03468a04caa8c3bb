"""What a fork server starts from: a framework, environment variables and packages."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import dask.config

from nbcluster.packages import environment
from nbcluster.protocol.orders import Prepare
from nbcluster.protocol.packages import Package
from nbcluster.protocol.spec import FRAMEWORK_MODULES, Framework
from nbcluster.protocol.variables import Variables

_NANNY_ONLY = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# A cell may print its environment.
_MAY_HOLD_KEYS = re.compile("DASK_(INTERNAL_INHERIT_CONFIG|DISTRIBUTED__.*TLS__)", re.IGNORECASE)


@dataclass(frozen=True)
class Recipe:
    framework: Framework
    # Only those that are read at import. A trainer sets the others itself.
    variables: Variables
    # The overlay's, by their folders in the cache.
    packages: dict[Path, Package]

    @classmethod
    def of(cls, order: Prepare, packages: Mapping[Path, Package]) -> Self:
        return cls(order.spec.framework, order.variables.read_at_import(), dict(packages))

    @property
    def replaces_framework(self) -> bool:
        loaded = {"numpy", *FRAMEWORK_MODULES[self.framework]}
        return any(package.name in loaded for package in self.packages.values())

    def environment(self) -> dict[str, str]:
        return self.variables.over(trainer_environment())


def trainer_environment() -> dict[str, str]:
    variables = dict(os.environ)
    # Dask's nanny holds its workers to one thread each; a trainer should have the machine.
    nanny = dask.config.get("distributed.nanny.pre-spawn-environ")
    for name in (*_NANNY_ONLY, "MALLOC_TRIM_THRESHOLD_"):
        if variables.get(name) == str(nanny.get(name)):
            del variables[name]
    for name in filter(_MAY_HOLD_KEYS.match, os.environ):
        del variables[name]
    variables.pop("TF_CONFIG", None)
    variables.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    variables.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    variables.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return variables | {
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        # Sets of strings must iterate in one order on all ranks.
        "PYTHONHASHSEED": "0",
    }


def surroundings() -> tuple[dict[str, str], str]:
    """A trainer must find what a new Python would: today's variables and installed packages."""
    return trainer_environment(), environment.current().stamp
