"""Stored runs from a notebook: with no cluster, and forked by the magic."""

import pickle
import shutil

import pytest
from IPython.core.error import UsageError

import nbcluster
from nbcluster.notebook.magics import runs
from nbcluster.notebook.magics.subcommands import run_subcommand
from tests.release import FROZEN, STORED

CELL = """
%%cluster -n 1 --name counted {}
for epoch in nbcluster.epochs({}, state=[seen]):
    seen.append(epoch)
"""


@pytest.fixture
def shown(folder, monkeypatch):
    """A notebook that has no cluster, and has runs from two releases."""
    shutil.copytree(FROZEN / "log-folder", folder / "logs/nbcluster/early")
    shutil.copytree(STORED, folder / "logs/nbcluster/digits")
    monkeypatch.setattr(runs, "current_session", lambda: None)
    monkeypatch.setattr(runs, "display", (displays := []).append)
    # Listing and drawing run no code from the folder.
    for name in ("load", "loads"):
        monkeypatch.setattr(pickle, name, None)
    return displays


def test_runs_compare_and_logs_need_no_cluster(shown, capsys):
    run_subcommand(None, "runs", [])
    rows = {line.split()[0]: line.split()[1:] for line in repr(shown[-1]).splitlines()[2:]}
    assert rows["digits"][:5] == ["finished", "3", "1-3,", "best", "3"]
    assert rows["early"][0] == "unknown"
    assert nbcluster.load("early").epoch == 2
    run_subcommand(None, "compare", ["early", "logs/nbcluster/digits"])
    run_subcommand(None, "logs", ["digits"])
    output = capsys.readouterr().out
    assert "Comparing early, digits\n" in output
    assert "loss (train)" in output
    assert output.endswith("training\n")
    with pytest.raises(nbcluster.ClusterError, match="Did you mean digits"):
        run_subcommand(None, "compare", ["digit"])
    with pytest.raises(nbcluster.ClusterError, match="has only curves"):
        nbcluster.load("early").checkpoint()


def test_fork_and_resume_in_a_kernel(kernel):
    kernel.run("import nbcluster\nseen = []")
    kernel.run(CELL.format("", 3))
    assert "counted goes on from its checkpoint" in kernel.run(CELL.format("--resume", 5)).stderr
    assert kernel.value("seen") == [0, 1, 2, 3, 4]
    kernel.run("%cluster fork counted epoch = 3, epochs=4")
    assert kernel.value("seen") == [0, 1, 2, 3]
    assert "counted-fork" in kernel.run("%cluster runs").displays[0]["text/plain"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rate=0.1", "Say how many epochs the fork shares"),
        ("epoch=2 lr=0.1", "'lr' cannot be set"),
        ("epoch=two", "'two' is not a value for epoch"),
    ],
)
def test_a_wrong_fork_line(line, message):
    with pytest.raises(UsageError, match=message):
        run_subcommand(None, "fork", line.split())
