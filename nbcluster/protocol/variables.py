"""Environment variables that the user has set. They travel beside a run, and are never stored."""

import os
import re
from collections.abc import Mapping

from nbcluster.protocol.message import Message

# Read by a framework, or by a library under it, as it is loaded.
_READ_AT_IMPORT = re.compile(
    "(TF|KERAS|JAX|FLAX|XLA|TORCH[A-Z]*|PYTORCH|CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|GLOO|GRPC|OMP|GOMP|"
    "KMP|MKL|OPENBLAS|ONEDNN|DNNL|NPY|AUTOGRAPH|PROTOCOL_BUFFERS|TPU|LIBTPU|LD)_"
)


class Variables(Message, frozen=True):
    # None for one that was deleted.
    values: dict[str, str | None] = {}
    # For search paths: the user's own entries, which go ahead of the worker's.
    entries: dict[str, list[str]] = {}

    def __repr__(self) -> str:
        return f"Variables({', '.join([*self.values, *self.entries])})"

    def read_at_import(self) -> "Variables":
        return Variables(
            {name: value for name, value in self.values.items() if _READ_AT_IMPORT.match(name)},
            {name: added for name, added in self.entries.items() if _READ_AT_IMPORT.match(name)},
        )

    def over(self, environment: Mapping[str, str]) -> dict[str, str]:
        merged = {**environment, **self.values}
        for name, added in self.entries.items():
            own = filter(None, environment.get(name, "").split(os.pathsep))
            merged[name] = os.pathsep.join(dict.fromkeys([*added, *own]))
        return {name: value for name, value in merged.items() if value is not None}
