"""Versions of TensorFlow and Keras other than those that the overrides are tested with."""

import os
import pickle
import re
import subprocess
import sys
from unittest.mock import Mock

import pytest

import nbcluster
from nbcluster import ClusterError, RemoteError
from nbcluster.protocol import tested
from nbcluster.protocol.events import Formed
from nbcluster.trainer.backends.tensorflow import versions
from tests.support import ROOT, events_of, in_ci

# Today's Keras, with a number from the future and perhaps a change.
FUTURE = """
import wrapt

@wrapt.when_imported("keras")
def change(keras):
    from nbcluster.protocol import tested
    tested.NEWEST["keras"] = (3, 0)
    {}
"""
CHANGES = {
    "a method is gone": (
        "del keras.layers.BatchNormalization._moments",
        r"batch normalization.* broke \(AttributeError: .*_moments",
    ),
    "a step raises under a strategy": (
        (
            "import tensorflow as tf; T = keras.src.models.model.Trainer; stock = T.compute_loss; "
            "T.compute_loss = lambda *a, **k: 1 / 0 if tf.distribute.has_strategy() else "
            "stock(*a, **k)"
        ),
        r"fit with clipping.* broke \(ZeroDivisionError",
    ),
    "a loss is scaled in a new place": (
        (
            "import tensorflow as tf; T = keras.src.models.model.Trainer; stock = T.compute_loss; "
            "T.compute_loss = lambda *a, **k: stock(*a, **k) "
            "/ tf.distribute.get_strategy().num_replicas_in_sync"
        ),
        r"fit with clipping.* broke \(the \w+ differ from one process's",
    ),
}


@pytest.fixture
def future(tmp_path, monkeypatch, folder):
    def future(change):
        (tmp_path / "sitecustomize.py").write_text(FUTURE.format(change))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        return nbcluster.connect(workers=1)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return future


@pytest.mark.parity
def test_a_newer_version_that_passes_the_check_trains(future, tmp_path):
    with future("pass") as cluster:
        assert cluster.submit("import keras; two = float(keras.ops.add(1, 1))").result()["two"] == 2
    assert [path.read_text() for path in tmp_path.glob("cache/nbcluster/checks/*")] == ["\n"]


@pytest.mark.parity
@pytest.mark.parametrize("case", in_ci(CHANGES, "a loss is scaled in a new place"))
def test_a_newer_version_that_breaks_something_has_it_named_and_is_not_retried(future, case):
    change, named = CHANGES[case]
    with future(change) as cluster:
        run = cluster.submit("import keras")
        with pytest.raises(RemoteError, match=f"{named}.*Upgrade nbcluster"):
            run.result()
    assert len(events_of(run, Formed)) == 1


def test_a_finished_check_is_made_once_and_only_for_a_newer_version(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    check = Mock(side_effect=[(False, "it was killed"), (True, "fit broke"), (True, "")])
    monkeypatch.setattr(versions, "_check", check)
    assert versions.why_unfit() is None
    monkeypatch.setattr("keras.__version__", "3.99.0")
    found = [re.search(r"found: (.*?)\.", versions.why_unfit())[1] for _ in range(3)]
    assert found == ["it was killed", "fit broke", "fit broke"]
    monkeypatch.setattr("keras.__version__", "4.0.0.dev1")
    assert (versions.why_unfit(), versions.why_unfit(), check.call_count) == (None, None, 3)


def test_an_older_version_is_refused_on_a_worker_and_in_the_notebook(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow.__version__", "2.17.1")
    assert versions.why_unfit() == (
        "TensorFlow 2.17.1, but nbcluster needs 2.18 or later. "
        "Run `pip install 'tensorflow>=2.18'`."
    )
    (tmp_path / "keras.py").write_text("__version__ = '2.15.0'")
    command = [sys.executable, "-c", "import nbcluster.keras_compat"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "This Python has Keras 2.15.0, but nbcluster needs 3.8 or later" in done.stderr


def test_a_model_is_not_rebuilt_under_another_minor_version(monkeypatch):
    import keras

    from nbcluster.shipping import kinds

    layer = keras.layers.Dense(1)
    rebuild, arguments = pickle.loads(pickle.dumps(kinds.kind_of(layer).reduce(layer)))
    monkeypatch.setattr("nbcluster.shipping.kinds.keras.VERSION", (3, 99))
    with pytest.raises(ClusterError, match=r"A Dense from Keras 3.* under Keras 3\.99"):
        rebuild(*arguments)


def test_make_test_all_covers_every_minor_version():
    listed = re.search(r"(?m)^OLDER := (.*)", (ROOT / "Makefile").read_text())[1]
    pairs = [[tested.series(part) for part in pair.split("-")] for pair in listed.split()]
    assert pairs[0] == list(tested.OLDEST.values())
    for name, covered in zip(tested.OLDEST, zip(*pairs, strict=True), strict=True):
        (major, first), (_, last) = tested.OLDEST[name], tested.NEWEST[name]
        assert {*covered, (major, last)} == {(major, minor) for minor in range(first, last + 1)}
