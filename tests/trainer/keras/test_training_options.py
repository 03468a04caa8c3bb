import dask.config
import keras
import pytest

from tests.support import BACKEND, every_backend, in_ci, notices, only_tensorflow
from tests.support.parity import (
    assert_close,
    assert_parity,
    on_cluster,
    on_one_process,
    skip_if_stock_keras_refuses,
)

pytestmark = every_backend
# JAX's compiler shares out the step by itself.
our_own_step = pytest.mark.backends("tensorflow", "torch")

OPTIMIZERS = [
    "SGD(0.3, global_clipnorm=0.1)",
    "SGD(0.3, momentum=0.9, clipnorm=0.1, gradient_accumulation_steps=3)",
    "Adam(0.02, clipvalue=0.01, use_ema=True, ema_momentum=0.8, ema_overwrite_frequency=4)",
    "AdamW(keras.optimizers.schedules.CosineDecay(0.05, 10), weight_decay=0.5)",
]


@pytest.mark.parametrize("optimizer", in_ci(OPTIMIZERS, *OPTIMIZERS[:2]))
@pytest.mark.parity
def test_optimizer(cells, optimizer):
    assert_parity(cells, f"out = fit(classifier(keras.optimizers.{optimizer}), x, y)")


# `torch.compile` builds C++ for a minute or two.
COMPILED = pytest.param("jit_compile=True", marks=[pytest.mark.wide] * (BACKEND == "torch"))


@pytest.mark.parametrize("option", ["steps_per_execution=4", COMPILED, "run_eagerly=True"])
@pytest.mark.parity
@pytest.mark.wide_under("jax", "run_eagerly=True")
def test_compile_option(cells, option):
    skip_if_stock_keras_refuses(option)
    body = f"""
        model = classifier({option})
        out = fit(model, x, y, validation_data=(x[:30], y[:30]))
        out["predict"] = model.predict(x, verbose=0)
    """
    is_whole = (BACKEND, option) == ("jax", "run_eagerly=True")
    assert_parity(cells, body, notice="it is not compiled" if is_whole else None)


def test_mixed_precision_skips_an_overflow_on_all_ranks(cells):
    body = """
        keras.config.set_dtype_policy("mixed_float16")
        model = network(2, None)
        model.compile(keras.optimizers.SGD(0.05), "mse")
        target[3] = 3000  # In rank 0's rows only.
        out = {"weights": fit(model, x[:100], target[:100] / 8, epochs=1)["weights"]}
        out["steps"] = int(model.optimizer.inner_optimizer.iterations.numpy())
        keras.config.set_dtype_policy("float32")
    """
    run = assert_parity(cells, body, tolerance=2e-3)
    assert run.result()["out"]["steps"] == 4


def test_callbacks_see_the_same_logs(cells):
    body = """
        seen = []
        class Watch(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                seen.append([batch, logs["loss"], logs["accuracy"], self.params["epochs"]])
        callbacks = [
            Watch(),
            keras.callbacks.TerminateOnNaN(),
            keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.1),
            keras.callbacks.EarlyStopping(patience=2, min_delta=0.1, restore_best_weights=True),
        ]
        out = fit(classifier(), x, y, epochs=30, validation_split=0.2, callbacks=callbacks)
        out["seen"] = seen
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        out["scheduled"] = fit(classifier(), x, y, initial_epoch=2, epochs=4, callbacks=[schedule])
    """
    run = assert_parity(cells, body)
    assert len(run.result()["out"]["history"]["loss"]) < 30


def test_a_callback_that_stops_one_rank_stops_all(cells):
    body = """
        import nbcluster
        class Impatient(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                self.model.stop_training = batch == 2 and nbcluster.rank() == 1
        model = classifier()
        fit(model, x, y, callbacks=[Impatient()])
        out = int(model.optimizer.iterations.numpy())
    """
    assert on_cluster(cells, body).result()["out"] == 3


def test_weights_that_drift_apart_are_reported(cells):
    body = """
        import nbcluster
        model = classifier(keras.optimizers.SGD(0.1 + nbcluster.rank()))
        out = fit(model, x, y, epochs=1)
    """
    run = on_cluster(cells, body)
    run.result()
    assert "came to differ between ranks" in notices(run)


def test_files_on_a_shared_disk_are_whole(cells, tmp_path):
    body = f"""
        callbacks = [
            keras.callbacks.ModelCheckpoint("{tmp_path}/shared/best.keras"),
            keras.callbacks.CSVLogger("{tmp_path}/log.csv", append=True),
            keras.callbacks.BackupAndRestore("{tmp_path}/backup"),
        ]
        out = fit(classifier(), x, y, epochs=3, callbacks=callbacks)
    """
    weights = on_cluster(cells, body).result()["out"]["weights"]
    assert_close(keras.saving.load_model(tmp_path / "shared/best.keras").get_weights(), weights)
    assert [path.name for path in (tmp_path / "shared").iterdir()] == ["best.keras"]
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 4


@only_tensorflow
def test_a_step_takes_one_collective(cells):
    body = """
        gang = tf.distribute.get_strategy().extended.context.gang
        model, out = classifier(), []
        for rows in (40, 40, 100):
            before = gang.last_collective()[0]
            fit(model, x[:rows], y[:rows], epochs=1)
            out.append(gang.last_collective()[0] - before)
    """
    # Calling for a checkpoint takes one more. With no share, only the first fit saves.
    with dask.config.set({"nbcluster.checkpoint.share": 0}):
        _, two_steps, five_steps = on_cluster(cells, body).result()["out"]
    assert five_steps - two_steps == 3


@our_own_step
def test_compressed_gradients_stay_close(cells):
    body = "out = fit(classifier(), x, y)['weights']"
    found, wanted = on_cluster(cells, body, compress="fp16").result()["out"], on_one_process(body)
    assert_close(found, wanted, 2e-3)
    assert not (found[0] == on_cluster(cells, body).result()["out"][0]).all()


@pytest.mark.parametrize("compress", [None, "fp16"])
@our_own_step
def test_sync_every_takes_local_steps_then_averages(cells, compress):
    body = "out = fit(classifier(), x[:100], y[:100], epochs=1)['weights']"
    by_hand = """
        models = [classifier(), classifier()]
        weights = models[0].get_weights()
        for steps in ([0, 1], [2, 3], [4]):
            for rank, model in enumerate(models):
                model.set_weights(weights)
                for rows in (slice(20 * s + 10 * rank, 20 * s + 10 * rank + 10) for s in steps):
                    model.train_on_batch(x[rows], y[rows])
            weights = [(a + b) / 2 for a, b in zip(*(model.get_weights() for model in models))]
        out = weights
    """
    found = on_cluster(cells, body, sync_every=2, compress=compress).result()["out"]
    assert_close(found, on_one_process(by_hand), 1e-3 if compress else 1e-4)
