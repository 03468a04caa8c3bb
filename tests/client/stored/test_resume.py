"""`--resume`, and what a run leaves in its log folder."""

import shutil
import uuid

import dask.config
import numpy as np
import pytest

import nbcluster
from nbcluster.client.connect.connection import Connection
from nbcluster.client.stored import finding
from nbcluster.client.stored.old_folders import OldFolder
from nbcluster.store.record import blob_name
from tests.client.stored.cells import (
    assert_equal_weights,
    contents,
    curve,
    finish,
    modules_named_in,
    notebook,
    result,
    steered,
)
from tests.support import PATIENCE, Cells, every_backend, in_ci, notices, wait_until

pytestmark = pytest.mark.usefixtures("every_epoch")

FIT = """
print("training")
history = model.fit({}, epochs={}, verbose=0).history
"""
INPUTS = {"arrays": "x, y, batch_size=16, validation_split=0.25", "tf.data": "data"}


@pytest.mark.parametrize("given", INPUTS)
@pytest.mark.parity
@every_backend
@pytest.mark.wide_under("jax torch", "tf.data")
def test_more_epochs_here_and_then_in_a_new_notebook_on_fewer_workers(cluster, folder, given):
    whole, cells = notebook(cluster), notebook(cluster)
    unbroken = finish(whole, FIT.format(INPUTS[given], 6), seed=5, name="unbroken")
    finish(cells, FIT.format(INPUTS[given], 2), seed=5, name="long")
    # The notebook's model is trained by now, and its data set has been read twice.
    run = finish(cells, f"# Not there yet.\n{FIT.format(INPUTS[given], 4)}", resume="long")
    assert "long goes on from its checkpoint after epoch 2" in notices(run)
    assert cells["history"]["loss"] == whole["history"]["loss"][:4]

    cells = notebook(cluster)
    run = finish(cells, FIT.format(INPUTS[given], 6), resume=True, workers=1)
    assert_equal_weights(cells["model"], whole["model"], 1e-5)
    np.testing.assert_allclose(cells["history"]["loss"], whole["history"]["loss"], rtol=1e-5)
    stored = nbcluster.load("long")
    assert (run.name, run.logdir.name, stored.state, stored.epoch) == (
        "long",
        "long",
        "finished",
        6,
    )
    assert stored.scalars == run.scalars
    assert {key: len(p) for key, p in run.scalars.items()} == {
        key: len(points) for key, points in unbroken.scalars.items()
    }
    assert stored.logs() == "training\n" * 3
    assert_equal_weights(stored.checkpoint(), cells["model"])


@every_backend
def test_a_stopped_run_goes_on_within_its_epoch_and_makes_its_changes_again(cluster, folder):
    whole, cells = notebook(cluster), notebook(cluster)
    unbroken = finish(whole, steered({8: "Set(learning_rate=0.1)"}), seed=1)
    controls = {8: "Set(learning_rate=0.1)", 14: "Stop()"}
    stopped = finish(cells, steered(controls), seed=1, name="stopped")
    assert (stopped.state, len(curve(stopped))) == ("stopped", 3)
    shutil.copytree(stopped.logdir, folder / "copy")

    run = finish(cells, steered({}), resume="stopped")
    assert "at step 3 of epoch 3" in notices(run)
    assert_equal_weights(cells["model"], whole["model"])
    assert cells["history"] == whole["history"]
    assert run.scalars == unbroken.scalars == nbcluster.load("stopped").scalars
    in_event_files = OldFolder.open(run.logdir).scalars().points["train/epoch_loss"]
    assert [value for _, value, _ in in_event_files] == pytest.approx(curve(run))

    # With the later checkpoints lost, the change is made again, at the same step.
    stored = finding.find(folder / "copy")
    for entry in stored.record.checkpoints[1:]:
        state = stored.checkpoint(entry).snapshots[0].parts[0].state.stream
        (stored.folder.path / blob_name(state)).write_bytes(b"\0" * state.size)
    cells = notebook(cluster)
    run = finish(cells, steered({}), resume=folder / "copy")
    assert "is damaged, and is passed over" in notices(run)
    assert "goes on from its checkpoint after epoch 1" in notices(run)
    assert_equal_weights(cells["model"], whole["model"])
    assert [mark.label for mark in run._tracker.record.marks] == ["resumed", "learning rate = 0.1"]
    assert nbcluster.load(folder / "copy").scalars == unbroken.scalars


CHANGES = {
    "a layer": (
        "model = build(units=9)",
        r"has Dense \(tanh\) with weights \(4, 9\), \(9,\), where",
    ),
    "the optimizer": ("model = build(optimizer='adamw')", "has the optimizer AdamW, where it had"),
    "fewer rows": ("x, y = x[:80], y[:80]", r"`x` has the shape \(80, 4\), where it had \(96, 4\)"),
    "one label": ("y[95] += 1", "`y` has other values"),
    "fewer epochs": ("epochs = 1", "asks for 1 epochs, and the stored run has reached epoch 2"),
}


@pytest.mark.parity
def test_what_no_longer_fits_is_named_and_nothing_is_harmed(cluster, folder):
    source = """
        log = keras.callbacks.CSVLogger("log.csv")
        model.fit(x, y, batch_size=16, epochs=epochs, verbose=0, shuffle=False, callbacks=[log])
    """
    (cells := notebook(cluster)).local("epochs = 2")
    finish(cells, source, name="kept", seed=3)
    before = contents(folder)
    for change, message in CHANGES.values():
        (cells := notebook(cluster)).local(f"epochs = 3\n{change}")
        with pytest.raises(nbcluster.RemoteError, match=message):
            result(cells.start(source, resume=True))
        assert contents(folder) == before
    for flags, message in [
        ({"resume": "kept", "seed": 4}, "has the seed 3"),
        ({"resume": "kept", "name": "other"}, "keeps its name"),
        ({"resume": "kpet"}, "Did you mean kept"),
        ({"resume": True, "name": "other"}, "no stored run named other.*--resume kept"),
    ]:
        with pytest.raises(nbcluster.ClusterError, match=message):
            cells.start(source, **flags)
    with pytest.raises(nbcluster.ClusterError, match="no stored run of this cell"):
        cells.start("print('something else')", resume=True)

    (cells := notebook(cluster)).local(
        "epochs = 3\nmodel.optimizer.learning_rate = 0.5\nmodel.optimizer.beta_1 = 0.8"
    )
    run = finish(cells, source, resume=True)
    assert "with the learning rate at 0.01, not 0.5" in notices(run)
    assert "you have changed beta_1 in `model` from 0.9 to 0.8. If" in notices(run)
    assert len((folder / "log.csv").read_text().splitlines()) == 4


@every_backend
def test_the_weights_open_with_keras_alone_and_nothing_names_our_modules(cluster, folder):
    cells = notebook(cluster)
    run = finish(cells, FIT.format("data", 2))
    (weights,) = run.logdir.glob("nbcluster-*/weights/epoch-0002.weights.h5")
    fresh = cells["keras"].models.clone_model(cells["model"])
    fresh.load_weights(weights)
    np.testing.assert_equal(fresh.get_weights(), cells["model"].get_weights())
    assert modules_named_in(run.logdir) == set()


OWN_LOOP = """
import os
for epoch in nbcluster.epochs({}, state=[counts]):
    counts.append(epoch + np.random.random())
    if epoch == 2 and os.path.exists(flag):
        os._exit(1)
"""


def counting(cluster, folder):
    cells = Cells(cluster)
    cells.local(f"import nbcluster, numpy as np\ncounts, flag = [], {str(folder / 'flag')!r}")
    return cells


@pytest.mark.parametrize("writer", in_ci(["scheduler", "kernel", "url"], "scheduler", "url"))
def test_a_cell_whose_run_was_cut_short_mentions_resume(cluster, folder, monkeypatch, writer):
    """A URL in memory is the kernel's alone, so the kernel has to write it."""
    flags = {"logdir": f"memory://{uuid.uuid4().hex}"} if writer == "url" else {}
    if writer == "kernel":
        monkeypatch.setattr(cluster._session.connection, "can_store", lambda *_: False)
    whole = counting(cluster, folder)
    finish(whole, OWN_LOOP.format(5), seed=2, workers=1, **flags)
    (folder / "flag").touch()
    cells = counting(cluster, folder)
    cut = cells.start(OWN_LOOP.format(4), seed=2, workers=1, max_restarts=0, **flags)
    with pytest.raises(nbcluster.RemoteError, match=f"`%%cluster --resume {cut.name}` goes on"):
        cut.result(PATIENCE)
    assert cut._tracker.spec.storage.by_scheduler == (writer == "scheduler")
    (folder / "flag").unlink()

    again = finish(counting(cluster, folder), OWN_LOOP.format(5), workers=1, **flags)
    assert (
        f"To go on after epoch 2 instead, interrupt it and use `%%cluster --resume {cut.name}`"
        in (notices(again))
    )
    finish(cells, OWN_LOOP.format(5), resume=cut.name, **flags)
    assert cells["counts"] == whole["counts"]
    assert nbcluster.load(flags.get("logdir", cut.name)).checkpoint() == [whole["counts"]]


GATED = """
import os, time
for epoch in nbcluster.epochs({}, state=[counts]):
    counts.append(epoch)
    print("epoch", epoch)
    while epoch == 1 and os.path.exists(flag):
        time.sleep(0.01)
"""


@pytest.mark.parametrize("place", ["shared folder", "shared url", "the kernel's own"])
def test_a_run_that_goes_on_without_its_kernel(cluster, folder, monkeypatch, place):
    flags = {"name": "night", "workers": 1}
    flags |= {"logdir": f"file://{folder}/bucket"} if place == "shared url" else {}
    is_shared, stored = place.startswith("shared"), flags.get("logdir", "night")
    if not is_shared:
        monkeypatch.setattr(Connection, "can_store", lambda *_: False)
    (folder / "flag").touch()
    with nbcluster.connect(cluster.client.scheduler.address, user="owl") as evening:
        run = counting(evening, folder).start(GATED.format(4), **flags)
        wait_until(lambda: "epoch 1" in run.logs())
    assert nbcluster.load(stored).state == ("running" if is_shared else "interrupted")
    (folder / "flag").unlink()
    held = cluster._session.connection.summaries
    wait_until(lambda: any(each.id == run._tracker.id and each.state.ended for each in held()))
    if is_shared:
        wait_until(lambda: nbcluster.load(stored).state == "finished")
        assert nbcluster.load(stored).checkpoint() == [[0, 1, 2, 3]]

    morning = finish(cells := counting(cluster, folder), GATED.format(5), resume=True, **flags)
    assert (morning.logs(), cells["counts"]) == ("epoch 4\n", [0, 1, 2, 3, 4])
    assert nbcluster.load(stored).logs() == "".join(f"epoch {epoch}\n" for epoch in range(5))


BEST = """
pathlib.Path("data.txt").read_text()
for epoch in nbcluster.epochs({}, state=[best]):
    best["loss"] = min(best["loss"], abs(epoch - 1) + offset)
"""


def test_what_the_notebook_has_today_is_overruled_or_mentioned(cluster, folder):
    def fresh(offset=0):
        (cells := Cells(cluster)).local("import nbcluster, pathlib\nbest = {'loss': 9}")
        cells["offset"] = offset
        return cells

    (folder / "data.txt").write_text("old")
    finish(cells := fresh(), BEST.format(2), workers=1)
    # It finds `best` just as its checkpoint has it, and never changes it.
    assert notices(finish(cells, BEST.format(3), workers=1, resume=True)).count("\n") == 0
    (folder / "data.txt").write_text("new")
    run = finish(cells := fresh(offset=1), BEST.format(4), workers=1, resume=True)
    assert cells["best"] == {"loss": 0}
    assert "you have changed `offset` from 0 to 1" in notices(run)
    assert "Files have changed since run-" in notices(run)

    for source in ("print(best)", "for epoch in nbcluster.epochs(10**9): pass"):
        with pytest.raises(nbcluster.RemoteError, match="no longer has the training loop"):
            result(cells.start(source, workers=1, resume=run.name))


def test_a_live_run_cannot_be_resumed_and_the_setting_turns_storing_off(
    cluster, folder, monkeypatch
):
    cells = counting(cluster, folder)
    run = cells.start(OWN_LOOP.format(3), step=True, workers=1, name="live")
    run.wait("paused", timeout=PATIENCE)
    assert repr(nbcluster.load("live")) == "<StoredRun live: paused, 1 epochs>"
    with pytest.raises(nbcluster.ClusterError, match="live is still paused on this cluster"):
        cells.start(OWN_LOOP.format(3), resume=True, workers=1)
    with monkeypatch.context() as patch:
        patch.setattr(cluster._session.connection, "summaries", list)
        with pytest.raises(nbcluster.ClusterError, match="paused on another cluster"):
            cells.start(OWN_LOOP.format(3), resume=True, workers=1)
    run.stop()
    result(run)
    with dask.config.set({"nbcluster.store.runs": False}):
        run = finish(cells, OWN_LOOP.format(3), workers=1, name="unstored")
    assert not run.logdir.exists()
    with pytest.raises(nbcluster.ClusterError, match="is not stored"):
        run.fork(1)
