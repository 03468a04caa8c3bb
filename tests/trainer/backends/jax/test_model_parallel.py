"""`keras.distribution` across the workers."""

import json

import dask.config
import pytest

import nbcluster
from benchmarks.model_parallel import CELL
from tests.client.stored.cells import finish, modules_named_in, result
from tests.support import in_ci, notices
from tests.trainer.backends.jax.cells import (
    DISTRIBUTION,
    FIT,
    KERAS_MODEL,
    assert_close,
    in_one_process,
)

pytestmark = [
    pytest.mark.backends("jax"),
    pytest.mark.timeout(600),
    pytest.mark.usefixtures("every_epoch"),
]

DATA_PARALLEL = "keras.distribution.set_distribution(keras.distribution.DataParallel())"
EVERYTHING = """
callbacks = [
    keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    keras.callbacks.EarlyStopping(restore_best_weights=True, patience=9),
    keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9),
]
history = model.fit(
    x[:21], y[:21], batch_size=10, epochs=3, shuffle=False, verbose=0, callbacks=callbacks,
    validation_data=(x[:7], y[:7]),
).history
model.save_weights("last.weights.h5")
model.train_on_batch(x[:5], y[:5])
stepped = model.get_weights()
model.load_weights("last.weights.h5")
out = (
    *(history, stepped, model.get_weights(), model.evaluate(x, y, batch_size=7, verbose=0)),
    *(model.predict(x, batch_size=10, verbose=0), model(x[:3])),
    keras.saving.load_model("best.keras").predict_on_batch(x[:3]),
)
"""
OWN_SHAPES = """
own = [v.value.addressable_data(0).shape for v in (model.weights[0], model.optimizer.variables[2])]
"""
CASES = {
    "model": (DISTRIBUTION, 1, (6, 6)),
    "model and data": (DISTRIBUTION, 2, (6, 6)),
    "data": (DATA_PARALLEL, 1, (6, 12)),
}


def assert_plain(model):
    assert {(v._layout, len(v.value.devices())) for v in model.variables} == {(None, 1)}


@pytest.mark.parametrize("case", in_ci(CASES, "model and data"))
def test_it_does_what_one_process_does_and_comes_back_plain(cells, case):
    import keras

    distribution, devices, shape = CASES[case]
    with dask.config.set({"nbcluster.cpu-devices": devices}):
        run = cells.remote(distribution + KERAS_MODEL + EVERYTHING + OWN_SHAPES)
    saved = keras.saving.load_model("best.keras").predict_on_batch(cells["x"][:3])
    assert_close(cells["out"], wanted := in_one_process(cells, KERAS_MODEL + EVERYTHING))
    assert_close(saved, wanted[-1])
    assert cells["own"] == [shape] * 2
    assert "could not" not in notices(run)
    assert_plain(cells["model"])
    assert_close(cells["model"].predict(cells["x"], verbose=0), wanted[4])


@pytest.mark.wide
def test_recovery_is_bit_for_bit(cells, armed):
    source = DISTRIBUTION + KERAS_MODEL + FIT.format(epochs=4) + OWN_SHAPES
    undisturbed = result(cells.start(source))["out"]
    armed.write_text("1")
    run = cells.start(source)
    assert_close(result(run)["out"], undisturbed, 0)
    assert result(run)["own"] == [(6, 6)] * 2
    assert "from its checkpoint after epoch 2" in notices(run)
    assert "could not" not in notices(run)


@pytest.mark.parametrize("workers", in_ci([1, 3], 1))
def test_it_is_resumed_on_another_number_of_workers_and_opens_whole(cells, workers):
    first = finish(cells, DISTRIBUTION + KERAS_MODEL + FIT.format(epochs=2), name="split")
    halfway = in_one_process(cells, KERAS_MODEL + FIT.format(epochs=2))[1]
    assert_plain(model := nbcluster.load("split").checkpoint())
    assert_close(model.get_weights(), halfway)
    # With Keras alone.
    cells.local(KERAS_MODEL)
    (file,) = first.logdir.glob("nbcluster-*/weights/epoch-0002.weights.h5")
    (model := cells.pop("model")).optimizer = None
    model.load_weights(file)
    assert_close(model.get_weights(), halfway)
    assert modules_named_in(first.logdir) == set()

    source = KERAS_MODEL + FIT.format(epochs=4)
    resumed = finish(cells, DISTRIBUTION + source, resume="split", workers=workers)
    assert_close(result(resumed)["out"], in_one_process(cells, source))


@pytest.mark.wide
def test_the_notebooks_model_is_laid_out_and_trained_in_place(cells):
    cells.local(KERAS_MODEL + (fit := FIT.format(epochs=1)))
    model = cells["model"]
    cells.remote(DISTRIBUTION + fit + OWN_SHAPES)
    assert cells["own"] == [(6, 6)] * 2
    assert_plain(model)
    assert_close(model.get_weights(), in_one_process(cells, KERAS_MODEL + fit + fit)[1])
    # A later cell has no distribution until it sets one.
    cells.remote(fit + OWN_SHAPES)
    assert cells["own"] == [(6, 12)] * 2


def test_the_notebooks_own_distribution_is_not_passed_over(cells):
    import keras

    try:
        cells.local(DISTRIBUTION.replace("keras.distribution.initialize()", ""))
        with pytest.raises(nbcluster.ClusterError, match="Make and set it in this cell"):
            cells.start(KERAS_MODEL)
    finally:
        keras.distribution.set_distribution(None)


@pytest.mark.wide
def test_a_model_that_is_too_large_for_the_notebook_stays_and_trains_on(cells):
    fit = FIT.format(epochs=1)
    with dask.config.set({"nbcluster.ship.limit": "1 MB"}):
        large = KERAS_MODEL.replace("Dense(12", "Dense(20_000")
        run = cells.remote(DISTRIBUTION + large + fit)
        assert "`model` (sharded Sequential" in notices(run)
        cells.remote(fit + OWN_SHAPES)
    assert cells["own"] == [(6, 10_000)] * 2
    assert_close(cells["out"][0], in_one_process(cells, large + fit + fit)[0], 1e-3)


@pytest.mark.wide
def test_saving_on_one_rank_fails_with_its_line(cells):
    source = DISTRIBUTION + KERAS_MODEL + "nbcluster.rank() or model.save('alone.keras')"
    with pytest.raises(nbcluster.ClusterError, match=r"(?s)alone.keras.*needs all ranks"):
        cells.remote(source)


@pytest.mark.wide
def test_a_rank_needs_about_its_share_to_train_and_no_more_to_save(cells):
    cells.update(layers=24, width=1536, is_sharded=True)
    run, weights = cells.remote(CELL), 4 * 24 * 1536**2
    for rank in (0, 1):
        peaks = json.loads(run.logs(rank).splitlines()[-1])
        # With gradients and Adam's state, the whole model takes four times its weights.
        assert peaks["training"] < 3.5 * weights
        assert peaks["saving"] < peaks["training"] + weights / 4
