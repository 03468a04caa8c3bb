"""Which environment variables are the user's own doing."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from nbcluster.packages.environment import SITE_FOLDERS
from nbcluster.protocol.variables import Variables

# These say where a process is, or its place in a run, so each worker has its own.
_THE_WORKERS_OWN = re.compile(
    "HOME|PWD|OLDPWD|TMPDIR|TEMP|TMP|USER|LOGNAME|HOSTNAME|SHELL|DISPLAY|VIRTUAL_ENV|CONDA_.*|"
    "PYTHON(HOME|HASHSEED|PATH)|MPLBACKEND|DASK_.*|JPY_.*|KERAS_BACKEND|TF_CONFIG|"
    "(CUDA|HIP|ROCR)_VISIBLE_DEVICES|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|"
    "JAX_PLATFORMS|TPU_(WORKER_(ID|HOSTNAMES)|SKIP_MDS_QUERY)"
)
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")
# For what was set before we could see by whom.
_SET_BY_LIBRARIES = re.compile(
    "TERM|(CLICOLOR|FORCE_COLOR).*|(GIT_)?PAGER|PYDEVD_.*|DEBUGPY_.*|LC_CTYPE|__.*|TF2_BEHAVIOR|"
    "TPU_ML_PLATFORM.*|ENABLE_RUNTIME_UPTIME_TELEMETRY|KMP_(DUPLICATE_LIB_OK|INIT_AT_FORK)|"
    "TORCHINDUCTOR_CACHE_DIR|CUDA_MODULE_LOADING|QT_.*|HDF5_PLUGIN_PATH|MALLOC_TRIM_THRESHOLD_"
)
_JAX_DEFAULTS = {("TF_CPP_MIN_LOG_LEVEL", "1")}
_OURS, _STANDARD = str(Path(__file__).parents[2]), sysconfig.get_path("stdlib")


class _Origins:
    def __init__(self) -> None:
        # What the process began with. Windows tells only what it has now.
        started = psutil.Process().environ()
        self.not_the_users = started if "PATH" in started else dict(os.environ)
        for name, value in os.environ.items():
            if _SET_BY_LIBRARIES.fullmatch(name) or re.search("(site|dist)-packages", value):
                self.not_the_users[name] = value
        if "jax" in sys.modules:
            self.not_the_users |= dict(_JAX_DEFAULTS & os.environ.items())
        # Set by the user's own line, perhaps to the very value that was inherited.
        self.named: set[str] = set()

    def note(self, name: str, value: str | None, frame: FrameType | None) -> None:
        callers: list[FrameType] = []
        # People also use `clear` and `update` to put back all that there was.
        is_wholesale = False
        while frame and not (callers and callers[-1].f_code.co_name == "<module>"):
            if frame.f_globals.get("__name__") not in ("os", "collections.abc"):
                callers.append(frame)
            elif not callers:
                is_wholesale |= frame.f_code.co_name in ("clear", "update")
            frame = frame.f_back
        files = [caller.f_code.co_filename for caller in callers] or [""]
        module = callers[0].f_globals.get("__name__", "") if callers else ""
        is_import = frame is not None and callers[-1].f_globals.get("__name__") != "__main__"
        is_machinery = files[0].startswith(_OURS) or module.startswith("distributed.")
        if is_machinery or (is_import and _is_library(files[-1])):
            if name not in self.named and value is not None:
                self.not_the_users[name] = value
        elif not is_wholesale and (not _is_library(files[0]) or module.endswith("magics.osm")):
            self.named.add(name)


@functools.cache
def watch() -> _Origins:
    """From here on, each change is traced to the user or to a library that is being imported."""
    origins = _Origins()

    def noting(change: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(change)
        def noted(name: Any, *value: Any) -> None:
            change(name, *value)
            text = os.fsdecode(value[0]) if value else None
            origins.note(os.fsdecode(name), text, sys._getframe(1))  # noqa: SLF001

        return noted

    # `os.environ` calls these.
    os.putenv, os.unsetenv = noting(os.putenv), noting(os.unsetenv)
    return origins


def of_the_user() -> Variables:
    origins, now = watch(), dict(os.environ)
    before = origins.not_the_users
    names = origins.named | {name for name, value in now.items() if before.get(name) != value}
    # Deleting one that the kernel never inherited leaves a worker's own alone.
    names = {name for name in names if name in now or name in before}
    values, entries = {}, {}
    for name in sorted(name for name in names if not _THE_WORKERS_OWN.fullmatch(name)):
        if name not in _SEARCH_PATHS:
            values[name] = now.get(name)
        elif os.pathsep == ":":
            inherited = {"", *before.get(name, "").split(":")}
            if added := [entry for entry in now.get(name, "").split(":") if entry not in inherited]:
                entries[name] = added
    return Variables(values, entries)


def _is_library(filename: str) -> bool:
    parts = Path(filename).parts
    return filename.startswith((_STANDARD, "<frozen")) or any(f in parts for f in SITE_FOLDERS)
