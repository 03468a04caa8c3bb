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


def old_keras(folder):
    """The variables under which a process finds Keras 3.1 installed."""
    (found := folder / "old" / "keras-3.1.0.dist-info").mkdir(parents=True)
    (found / "METADATA").write_text("Name: keras\nVersion: 3.1.0\n")
    return {"PYTHONPATH": str(found.parent)}
