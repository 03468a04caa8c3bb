"""Dask's own commands, on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil


@contextmanager
def dask_command(
    *arguments, cwd, listen=("--host", "127.0.0.1"), dashboard="127.0.0.1:0", **variables
):
    loopback = [*listen, "--dashboard-address", dashboard, "--no-dashboard"]
    command = [sys.executable, "-m", "dask", *map(str, arguments), *loopback]
    with subprocess.Popen(
        command, cwd=cwd, env=os.environ | variables, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def as_windows(folder):
    """The variables under which a Dask node says that it runs Windows."""
    (folder / "windows").mkdir()
    (folder / "windows" / "sitecustomize.py").write_text(
        "import distributed.versions as v\n"
        "v.get_system_info = lambda real=v.get_system_info: real() | {'OS': 'Windows'}\n"
    )
    return {"PYTHONPATH": str(folder / "windows")}
