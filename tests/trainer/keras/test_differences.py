"""Parity wherever Keras's versions differ. Each supported version runs these."""

import pytest

from tests.support import every_backend
from tests.support.parity import assert_close, assert_parity, skip_if_stock_keras_refuses

pytestmark = [pytest.mark.parity, every_backend]

CASES = {
    "an activity regularizer, and each output's logged loss": """
        given = keras.Input((6,))
        hidden = layers.Dense(4, "tanh", activity_regularizer="l1")(given)
        model = keras.Model(given, [layers.Dense(3, "softmax")(hidden), layers.Dense(2)(hidden)])
        model.compile("sgd", [SPARSE, "mse"])
        out = fit(model, x, [y, target], batch_size=30)
        out["history"] = list(out["history"].values())
    """,
    "weight decay that excludes a layer by name, with averaged weights": """
        optimizer = keras.optimizers.SGD(
            0.1, weight_decay=0.5, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4
        )
        optimizer.exclude_from_weight_decay(var_names=["hidden", "bias"])
        model = network(name="hidden")
        model.compile(optimizer, SPARSE)
        out = fit(model, x[:100], y[:100])
    """,
    "the step numbers that callbacks get": """
        seen = []
        class Watch(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs=None):
                seen.append(batch)
            on_test_batch_end = on_predict_batch_end = on_train_batch_end
        model, watched = classifier(steps_per_execution=2), {"callbacks": [Watch()], "verbose": 0}
        out = fit(model, pairs().take(4), epochs=1, **watched)
        model.evaluate(pairs().take(4), **watched)
        model.predict(x[:80], batch_size=20, **watched)
        out["seen"] = seen
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_this_version_does(cells, case):
    skip_if_stock_keras_refuses(CASES[case])
    assert_parity(cells, CASES[case])


def test_a_model_travels_with_its_graph_its_optimizer_and_the_seed(cells):
    before = """
        import keras, numpy as np, tensorflow as tf
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        x = np.linspace(0, 1, 16, dtype="float32").reshape(8, 2)
        given = keras.Input((2,))
        model = keras.Model(given, keras.layers.Dense(2)(keras.layers.Dense(3)(given)))
        optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_list=[model.layers[1].kernel])
        model.compile(optimizer, "mse")
        model.fit(x, x, shuffle=False, verbose=0)
        keras.random.normal([1])
    """
    cell = """
        board = keras.callbacks.TensorBoard("board", write_graph=False)
        model.fit(x, x, shuffle=False, verbose=0, callbacks=[board])
        features = keras.Model(model.input, model.layers[1].output)
        out = [keras.ops.convert_to_numpy(v) for v in (features(x), keras.random.normal([2]))]
    """
    after = """
        model.fit(x, x, shuffle=False, verbose=0)
        out.append(keras.Model(model.input, model.layers[1].output).predict_on_batch(x))
    """
    for source in (before, cell, after):
        cells.local(source)
    wanted = cells["out"]
    cells.local(before)
    run = cells.remote(cell)
    cells.local(after)
    assert_close(cells["out"], wanted)
    assert (
        len(run.scalars["train/epoch_loss"]) == len(run.scalars["train/epoch_learning_rate"]) == 1
    )
