"""The package, installed outside the checkout, runs the quickstart."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, in_ci

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]


def run(*command, cwd, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "VIRTUAL_ENV"}
    # Compiling what is imported is quicker than compiling all, or compiling it in each process.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_quickstart_runs(python, folder, **variables):
    shutil.copytree(ROOT / "demo_notebooks", folder / "demo", ignore=shutil.ignore_patterns("logs"))
    check = "import nbcluster.notebook.panel.channel as p; print(p.frontend_is_built(), p.__file__)"
    assert run(python, "-c", check, cwd=folder).startswith(f"True {python.parent.parent}")
    printed = run(python, "demo/run.py", "demo/quickstart.ipynb", cwd=folder, **variables)
    assert "2 workers" in printed
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", printed)[1]) > 90


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """One environment for both tests, since TensorFlow is slow to install."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    run("git", "clone", ROOT, "source", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=folder)
    shutil.rmtree(folder / "source")
    (built,) = (folder / "dist").glob("*.whl")
    return built


def uv_install(python, *arguments):
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, *arguments, cwd=ROOT)


def test_a_wheel(python, wheel, tmp_path):
    uv_install(python, f"{wheel}[demo]")
    assert_quickstart_runs(python, tmp_path)


BEYOND_THE_QUICKSTART = """
import importlib.util, nbcluster
assert not importlib.util.find_spec("tensorflow")
cell = '''
import keras, numpy as np
class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 3
    def __getitem__(self, index):
        return np.full((5, 2), index / 3), np.ones((5, 1))
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
callbacks = [keras.callbacks.TensorBoard("board"), keras.callbacks.ModelCheckpoint("last.keras")]
model.fit(Rows(), epochs=2, verbose=0, callbacks=callbacks)
'''
if __name__ == "__main__":
    with nbcluster.connect(workers=2) as cluster:
        run = cluster.submit(cell)
        run.result()
        print([len(run.scalars[f"train/epoch_{tag}"]) for tag in ("loss", "learning_rate")])
"""


@pytest.mark.parametrize("backend", in_ci(["jax", "torch"], "jax"))
def test_only_the_variable_changes_where_there_is_no_tensorflow(wheel, tmp_path, backend):
    run(sys.executable, "-m", "venv", tmp_path / "environment", cwd=tmp_path)
    python = tmp_path / "environment" / "bin" / "python"
    if backend == "torch":
        # With pip, which follows its own settings for where to find a CPU build.
        run(python, "-m", "pip", "install", "--no-compile", "torch==2.13.0", cwd=tmp_path)
    uv_install(python, f"{wheel}[{backend}]", "nbclient", "scikit-learn", "tensorboardX")
    variables = {"KERAS_BACKEND": backend}
    assert_quickstart_runs(python, tmp_path, **variables)
    (tmp_path / "more.py").write_text(BEYOND_THE_QUICKSTART)
    assert run(python, "more.py", cwd=tmp_path, **variables).endswith("[2, 2]\n")
    assert (tmp_path / "last.keras").is_file()


@pytest.mark.wide
def test_pip_from_git(python, tmp_path):
    run(python, "-m", "pip", "uninstall", "--yes", "nbcluster", cwd=tmp_path)
    # The pip that comes with Python 3.11 wants a host in the URL.
    url = ROOT.as_uri().replace("file://", "git+file://localhost")
    run(python, "-m", "pip", "install", f"nbcluster[demo] @ {url}", cwd=tmp_path)
    assert_quickstart_runs(python, tmp_path)
