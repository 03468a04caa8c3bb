import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.colab.classic import ClassicNotebook
from tests.notebook.browser import SETUP
from tests.support import ROOT
from tests.support.browser import TIMEOUT_SECONDS, chromium_page, jupyter_lab

PACKAGES = Path(__file__).with_name("packages.txt")
PYTHON = "3.12"


@dataclass
class Environment:
    python: Path
    before: dict[str, str]
    after: dict[str, str]


def run(*command, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "VIRTUAL_ENV"}
    done = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*arguments, **variables):
    return run(sys.executable, "-m", "uv", *arguments, **variables)


def versions(python):
    listed = json.loads(uv("pip", "list", "--python", python, "--format", "json"))
    return {package["name"]: package["version"] for package in listed}


@pytest.fixture(scope="package")
def colab(tmp_path_factory):
    """Colab's packages, and then `pip install` of a wheel of this checkout."""
    folder = tmp_path_factory.mktemp("colab")
    python = folder / "environment" / "bin" / "python"
    # The variable lets pyenv's shim find that version.
    uv("venv", "--python", PYTHON, python.parents[1], PYENV_VERSION=PYTHON)
    uv("pip", "install", "--python", python, "--requirement", PACKAGES, "pip")
    before = versions(python)
    uv("build", "--wheel", "--out-dir", folder, ROOT, SKIP_JUPYTER_BUILDER="1")
    run(python, "-m", "pip", "install", "--no-compile", *folder.glob("*.whl"))
    yield Environment(python, before, versions(python))
    shutil.rmtree(folder)


@pytest.fixture(scope="package")
def server(colab, tmp_path_factory):
    """It serves the classic Notebook, with ipywidgets 7 and no extension, and JupyterLab."""
    folder = tmp_path_factory.mktemp("notebooks")
    shutil.copy(ROOT / "demo_notebooks" / "quickstart.ipynb", folder)
    expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with jupyter_lab(folder, colab.python) as lab:
        yield lab


@pytest.fixture(scope="package")
def quickstart(server):
    """After Run All. The tests go on in its kernel, with its warm trainers."""
    with chromium_page() as page:
        notebook = ClassicNotebook(page, server, "quickstart.ipynb")
        notebook.run_all()
        notebook.finish(notebook.start(SETUP[SETUP.index("import time") :]))
        yield notebook


@pytest.fixture
def notebook(quickstart):
    yield quickstart
    # A test that failed must not leave the next one waiting behind its run.
    quickstart.interrupt()
    quickstart.finish(quickstart.start("%cluster stop --all"))
