"""Settings: Dask configuration under `nbcluster.*`, with defaults in nbcluster.yaml."""

import contextlib
import math
import operator
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import dask.config
import yaml
from dask.utils import parse_bytes, parse_timedelta

from nbcluster.protocol.errors import ClusterError

_DEFAULTS = yaml.safe_load(files("nbcluster").joinpath("nbcluster.yaml").read_text("utf-8"))
dask.config.update_defaults(_DEFAULTS)


def get(key: str) -> Any:
    return dask.config.get(f"nbcluster.{key}")


def size(key: str) -> int:
    return int(_amount(key, parse_bytes, 'a size, such as "64 MB"'))


def seconds(key: str) -> float:
    return float(_amount(key, parse_timedelta, 'a length of time, such as "30s"'))


def count(key: str) -> int:
    return int(_amount(key, operator.index, "a whole number, such as 2"))


def switch(key: str) -> bool:
    if not isinstance(value := get(key), int) and str(value).lower() not in ("true", "false"):
        raise ClusterError(f"The setting nbcluster.{key} is {value!r}. Make it true or false.")
    return str(value).lower() not in ("false", "0")


def share(key: str) -> float:
    return _amount(key, float, "a number from 0 up, such as 0.05")


def check(prefix: str = "", defaults: dict[str, Any] = _DEFAULTS["nbcluster"]) -> None:
    """Read each as the kind that its default is, since a bad one met later would strand a run."""
    for name, default in defaults.items():
        key = f"{prefix}{name}"
        match default:
            case dict():
                check(f"{key}.", default)
            case str():
                (size if default.endswith("B") else seconds)(key)
            case float():
                share(key)
            case int() if not isinstance(default, bool):
                count(key)


def _amount(key: str, parse: Callable[[Any], float], kind: str) -> float:
    value = get(key)
    # Dask's parsers raise whatever they run into.
    with contextlib.suppress(AttributeError, LookupError, OverflowError, TypeError, ValueError):
        if 0 <= (amount := parse(value)) < math.inf:
            return amount
    raise ClusterError(f"The setting nbcluster.{key} is {value!r}. Make it {kind}.")


def scratch_folder() -> str | None:
    """Dask's own setting for temporary files; None means the system's."""
    folder: str | None = dask.config.get("temporary-directory", None)
    return folder
