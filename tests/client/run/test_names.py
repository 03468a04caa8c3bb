"""A run's name, and the folder that it gives."""

import pytest

from nbcluster import ClusterError
from nbcluster.client.options import RunOptions
from nbcluster.client.submit import logdirs


@pytest.mark.parametrize("length", [40, 100])
def test_a_name_is_counted_in_characters_and_its_folder_fits_the_disk(cells, length):
    name = "\u6a21" * length
    source = "import tensorflow as tf; tf.summary.scalar('x', 1, step=0)"
    runs = [cells.remote(source, name=name, workers=1) for _ in range(2)]
    assert [run.name for run in runs] == [name, name]
    assert len({run.logdir for run in runs if any(run.logdir.iterdir())}) == 2


@pytest.mark.parametrize("name", ["x" * 101, "a/b", "..", "\ud800"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(ClusterError, match="cannot be a run's name"):
        RunOptions.from_flags({"name": name})


def test_named_runs_and_trials_take_no_number(cells):
    first, _, second = (cells.remote("1", workers=1, name=name) for name in (None, "own", None))
    assert int(second.name.removeprefix("run-")) == int(first.name.removeprefix("run-")) + 1
    assert logdirs.next_name("run", ["digits", "sweep-1.1", "sweep-1.2"]) == "run-1"
    (logdirs.LOG_ROOT / "run-2").mkdir(parents=True)
    assert logdirs.next_name("run", []) == "run-3"
