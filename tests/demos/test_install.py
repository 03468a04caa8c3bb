"""The package, installed outside the checkout, runs the quickstart."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "VIRTUAL_ENV"}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_quickstart_runs(python, folder):
    shutil.copytree(ROOT / "demo_notebooks", folder / "demo", ignore=shutil.ignore_patterns("logs"))
    check = "import nbcluster.notebook.panel.channel as p; print(p.frontend_is_built(), p.__file__)"
    assert run(python, "-c", check, cwd=folder).startswith(f"True {python.parent.parent}")
    printed = run(python, "demo/run.py", "demo/quickstart.ipynb", cwd=folder)
    assert "2 workers" in printed
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) > 90


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """One environment for both tests, since TensorFlow is slow to install."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin" / "python"


def uv_install(python, requirement):
    options = ["--python", python, "--compile-bytecode"]
    run(sys.executable, "-m", "uv", "pip", "install", *options, requirement, cwd=python.parent)


def test_a_wheel(python, tmp_path):
    run("git", "clone", ROOT, "source", cwd=tmp_path)
    run(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    shutil.rmtree(tmp_path / "source")
    uv_install(python, f"{wheel}[demo]")
    assert_quickstart_runs(python, tmp_path)


@pytest.mark.wide
def test_pip_from_git(python, tmp_path):
    run(python, "-m", "pip", "uninstall", "--yes", "nbcluster", cwd=tmp_path)
    run(python, "-m", "pip", "install", f"git+{ROOT.as_uri()}", "scikit-learn", cwd=tmp_path)
    assert_quickstart_runs(python, tmp_path)
