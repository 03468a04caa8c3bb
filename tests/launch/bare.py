"""Machines that have a Python and a package index, and nothing of ours."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import uv

from nbcluster.launch.bare.bundle import Bundle
from tests.support import wheels

BASE_PYTHON = Path(sys.executable).resolve()
NO_INDEX = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1"}
WHERE = """%%cluster
import os, sys
import brought
there, variables = (sys.prefix, brought.VALUE, nbcluster.world_size()), [*os.environ]
"""


@functools.cache
def _filled_cache():
    """uv's cache then stands for the index, which the tests' networks cannot reach."""
    pins = [pin for pin in Bundle()._blueprint["pins"] if not pin.startswith("torch=")]
    with tempfile.TemporaryDirectory() as target:
        install = ["pip", "install", "--quiet", f"--python={sys.executable}"]
        subprocess.run([uv.find_uv_bin(), *install, f"--target={target}", *pins], check=True)
    return subprocess.check_output([uv.find_uv_bin(), "cache", "dir"], text=True).strip()


def with_an_index(folder):
    """The variables of such a machine, which gets uv with pip, and the rest with uv. Outside a
    network namespace, put uv on its PATH, or pip would ask the real index too."""
    links = folder / "links"
    files = {"uv-0.data/scripts/uv": Path(uv.find_uv_bin()).read_bytes()}
    if not links.exists():
        wheels.wheel(links, "uv", "0", files)
    index = {"UV_CACHE_DIR": _filled_cache(), "UV_OFFLINE": "1", "PIP_FIND_LINKS": str(links)}
    return index | {"PIP_CONFIG_FILE": os.devnull, "PIP_RETRIES": "0"}


def bring_a_package(kernel, folder):
    """With %pip, after the workers have started."""
    made = wheels.wheel(folder / "mine", "brought", "1.0", {"brought.py": "VALUE = 3"})
    site = folder / "mine" / "site-packages"
    kernel.run(f"%pip install --quiet --no-index --upgrade --target {site} {made}")
    kernel.run(f"import sys; sys.path.append({str(site)!r})")


def assert_it_runs_in_a_built_environment(kernel, folder, workers=1):
    bring_a_package(kernel, folder)
    kernel.run(WHERE)
    prefix, value, ranks = kernel.value("there")
    assert (prefix != sys.prefix, value, ranks) == (True, 3, workers)
    assert not kernel.value(
        "[name for name in variables if name[:11] in ('NBCLUSTER_B', 'NBCLUSTER_K')]"
    )
    return Path(prefix)
