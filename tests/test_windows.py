"""A notebook on Windows, with workers on Linux.

CI has the rules, under `ntpath`. `make test-windows` runs a real Windows Python under Wine.
"""

import ntpath
import os
import pickle
import subprocess
import sys
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbcluster
from nbcluster import ClusterError
from nbcluster.cli.join import join
from nbcluster.client import filenames
from nbcluster.cluster import versions
from nbcluster.notebook.magics.arguments import split_words
from nbcluster.shipping import paths
from nbcluster.shipping.packing import Reducer
from tests.support import ROOT

WITHOUT_POSIX = """
import os, pkgutil, signal, sys
import IPython, anywidget, distributed, ipykernel, psutil
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "pty", "resource", "termios"]))
del os.fork, os.killpg, os.getuid, signal.SIGKILL, signal.SIGCHLD
import nbcluster
for package in ("cli", "client", "notebook", "launch"):
    folder = os.path.join(*nbcluster.__path__, package)
    for module in pkgutil.walk_packages([folder], f"nbcluster.{package}."):
        if not module.name.endswith("__main__"):
            __import__(module.name)
"""


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(paths, "os", SimpleNamespace(path=ntpath, sep="\\"))


def test_the_notebooks_side_imports_without_posix():
    subprocess.run([sys.executable, "-c", WITHOUT_POSIX], check=True)


def test_paths_travel_with_forward_slashes_and_under_their_own_spelling(windows):
    assert paths.on_worker("..\\data\\x.csv") == "../data/x.csv"
    assert all(map(paths.is_anchored, ["C:\\x", "D:x", "/x", "\\x", "\\\\host\\share"]))
    strings = ["data\\x.csv", "./data/a\\b.png", "data/x.csv", "a\\n"]
    assert paths.backslashed(strings, {"data\\x.csv", "data\\a\\b.png"}) == {
        "data\\x.csv": "data\\x.csv",
        "data/a\\b.png": "data\\a\\b.png",
    }


def test_a_path_object_is_rebuilt_for_the_other_system():
    Reducer(stream := BytesIO(), {}, {}, bool).dump(Path("data/x.csv"))
    assert b"PosixPath" not in stream.getvalue()
    assert pickle.loads(stream.getvalue()) == Path("data/x.csv")


@pytest.mark.parametrize(
    ("written", "saved"),
    [
        ("../out/model-12:30.keras", "../out/model-12_30.keras"),
        ("aux/Con.txt", "_aux/_Con.txt"),
        ("out\\what?.", "out/what__"),
        ("C:\\x", "C_/x"),
        ("console/a b.txt", "console/a b.txt"),
    ],
)
def test_a_name_that_windows_forbids_is_changed(windows, written, saved):
    assert filenames.local_path(written) == saved


def test_a_backslash_in_a_magic_is_part_of_a_path(windows):
    words = split_words(r'connect C:\Users\ana\cluster.json --upload "my data\x" # why')
    assert words == ["connect", r"C:\Users\ana\cluster.json", "--upload", r"my data\x"]


def test_what_cannot_work_is_refused_with_the_way_round(request):
    start, connect = nbcluster.start, nbcluster.connect
    start("slurm", dry_run=True)
    request.getfixturevalue("windows")
    with pytest.raises(ClusterError, match=r"Local workers cannot train on Windows.*WSL"):
        connect()
    with pytest.raises(ClusterError, match=r"A worker cannot train on Windows.*WSL"):
        join(Path("cluster.json"), None, 0)
    with pytest.raises(ClusterError, match="login node"):
        start("slurm", dry_run=True)


def test_a_worker_on_windows_is_turned_away():
    ours = versions.installed()
    theirs = versions.read({"packages": ours, "host": {"OS": "Windows"}})
    assert "It runs Windows, where a worker cannot train" in versions.misfit(theirs, ours)


NOTEBOOK = r"""
import glob, sys, time
from pathlib import Path
from IPython.core.interactiveshell import InteractiveShell

# Dask spins until it sees Windows's coarse clock tick, and Wine's is too fine for that.
from distributed.metrics import _WindowsTime
_WindowsTime.resync = lambda self: setattr(self, "delta", self.base_timer() - time.perf_counter())

shell = InteractiveShell.instance()
def run(cell):
    shell.run_cell(cell).raise_error()
    return shell.user_ns

assert sys.platform == "win32"
run("%load_ext nbcluster")
assert "inside WSL" in str(shell.run_cell("%cluster connect").error_in_exec)
run(f"%cluster connect {Path('scheduler.json').resolve()}")
run('''
import glob, os, keras, numpy as np
from pathlib import Path
from tools.more import twice
listed = glob.glob("data/a/*.txt")
joined, folder, path = os.path.join("data", "x.txt"), os.path.join("data", "a"), Path("DATA/x.txt")
x = np.linspace(0, 1, 32, dtype="float32")[:, None]
def trained():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, 2 * x, batch_size=8, epochs=2, shuffle=False, verbose=0)
    return model
''')
found = run('''%%cluster -n 2 --name a:b
read = [open(name).read() for name in (*listed, joined, path, os.path.join(folder, "y.txt"))]
os.makedirs("out")
Path("out/at 12:30.txt").write_text(twice("z"))
made, model = Path("out"), trained()
''')
assert found["read"] == ["y", "x", "x", "y"], found["read"]
assert (found["made"] / "at 12_30.txt").read_text() == "zz"
assert glob.glob("logs/nbcluster/a_b/train/events*")
run("np.testing.assert_allclose(model(x), trained()(x), atol=1e-6)")
run("%cluster doctor")
"""


@pytest.mark.windows
@pytest.mark.timeout(900)
def test_a_windows_notebook_trains_on_linux_workers(cluster, folder):
    files = {
        "scheduler.json": f'{{"address": "{cluster.client.scheduler.address}"}}',
        "data/x.txt": "x",
        "data/a/y.txt": "y",
        "tools/more.py": "def twice(text): return 2 * text",
        "script.py": NOTEBOOK,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    home = ROOT / "build" / "windows"
    wine = {
        "WINEPREFIX": str(home / "wine"),
        "WINEDEBUG": "-all",
        # Wine's own lacks functions that NumPy calls.
        "WINEDLLOVERRIDES": "ucrtbase=n,b",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": f"Z:{ROOT}",
    }
    command = ["wine", home / "python.exe", "-X", "utf8", "script.py"]
    done = subprocess.run(command, env=os.environ | wine, input="", capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert done.returncode == 0, said
    assert "Windows does not allow the name out/at 12:30.txt" in said
    assert "and 3 workers: no problems" in said
