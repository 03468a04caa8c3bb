"""Settings: Dask configuration under `nbcluster.*`, with defaults in nbcluster.yaml."""

from importlib.resources import files
from typing import Any

import dask.config
import yaml
from dask.utils import parse_bytes, parse_timedelta

dask.config.update_defaults(
    yaml.safe_load(files("nbcluster").joinpath("nbcluster.yaml").read_text(encoding="utf-8"))
)


def get(key: str) -> Any:
    return dask.config.get(f"nbcluster.{key}")


def size(key: str) -> int:
    return int(parse_bytes(get(key)))


def seconds(key: str) -> float:
    return float(parse_timedelta(get(key)))


def scratch_folder() -> str | None:
    """Dask's own setting for temporary files; None means the system's."""
    folder: str | None = dask.config.get("temporary-directory", None)
    return folder
