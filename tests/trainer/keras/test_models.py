import pytest

from tests.support import every_backend, only_on, only_tensorflow
from tests.support.parity import assert_close, assert_parity, on_cluster, on_one_process

pytestmark = every_backend

CASES = {
    "several inputs and outputs": """
        a, b = keras.Input((4,), name="a"), keras.Input((2,), name="b")
        hidden = layers.Dense(8, "tanh")(layers.Concatenate()([a, b]))
        heads = {
            "kind": layers.Dense(3, "softmax", name="kind")(hidden),
            "size": layers.Dense(2, name="size")(hidden),
        }
        model = keras.Model({"a": a, "b": b}, heads)
        model.compile(
            "adam", {"kind": SPARSE, "size": "mse"}, {"kind": 1.0, "size": 0.3}, {"size": ["mae"]}
        )
        inputs = {"a": x[:, :4], "b": x[:, 4:]}
        out = fit(model, inputs, {"kind": y, "size": target}, batch_size=22)
        out["predict"] = model.predict(inputs, verbose=0)
    """,
    "subclassed and built late": """
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.hidden, self.head = layers.Dense(8, "tanh"), layers.Dense(3, "softmax")
            def call(self, x):
                return self.head(self.hidden(x))
        model, late = Net(), keras.Sequential([layers.Dense(3, "softmax")])
        model.compile("adam", SPARSE, metrics=["accuracy"])
        late.compile("adam", SPARSE)
        out = [fit(model, x, y), fit(late, x, y)]
    """,
    "embedding and recurrence": """
        stack = [layers.Embedding(9, 4, mask_zero=True), layers.SimpleRNN(4, return_sequences=True)]
        model = keras.Sequential([keras.Input((5,)), *stack, layers.Dense(9, "softmax")])
        model.compile(keras.optimizers.RMSprop(0.01), SPARSE, weighted_metrics=["accuracy"])
        out = fit(model, tokens, tokens[:, ::-1].copy())
    """,
    "a masked loss": """
        stack = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(9, "softmax")]
        model = keras.Sequential([keras.Input((5,)), *stack])
        assert model.outputs[0]._keras_mask is not None
        model.compile(keras.optimizers.SGD(1.0), SPARSE, metrics=["accuracy"])
        out = fit(model, tokens, tokens[:, ::-1].copy(), sample_weight=rng.random((101, 5)))
    """,
    "token and position embeddings": """
        class Embed(layers.Layer):
            def __init__(self):
                super().__init__()
                self.token, self.position = layers.Embedding(9, 4), layers.Embedding(5, 4)
            def call(self, tokens):
                return self.token(tokens) + self.position(ops.arange(5))
        model = keras.Sequential(
            [keras.Input((5,)), Embed(), layers.Flatten(), layers.Dense(3, "softmax")]
        )
        model.compile(keras.optimizers.Adagrad(0.1, clipnorm=0.1), SPARSE)
        out = fit(model, tokens, y)
    """,
    "regularisers, constraints and a frozen layer": """
        model = network(
            kernel_regularizer="l2", activity_regularizer="l1", kernel_constraint="unit_norm"
        )
        model.layers[-1].trainable = False
        model.compile(keras.optimizers.SGD(0.3), SPARSE)
        out = fit(model, x, y)
    """,
    "sum and weighted-mean reductions": """
        out = []
        for reduction in ("sum", "mean_with_sample_weight"):
            model = network(2, None, kernel_regularizer="l2")
            model.compile(keras.optimizers.SGD(0.01), keras.losses.Huber(reduction=reduction))
            out.append(fit(model, x, target, sample_weight=rng.random(101)))
    """,
    "synchronized BatchNormalization": """
        stack = [
            layers.Dense(4),
            layers.BatchNormalization(synchronized=True),
            layers.Dense(3, "softmax"),
        ]
        model = keras.Sequential([keras.Input((6,)), *stack])
        model.compile(keras.optimizers.SGD(0.3), SPARSE)
        out = fit(model, x[:100], y[:100], batch_size=19, validation_data=(x, y))
    """,
    "predict that draws, and averaged weights": """
        given = keras.Input((6,))
        drawing = keras.Model(given, layers.Dropout(0.5, seed=3)(given, training=True))
        out = [drawing.predict(x, batch_size=15, verbose=0) for _ in range(2)]
        model = classifier(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.5))
        out += [fit(model, x[:40], y[:40]), model.evaluate(x[:40], y[:40], verbose=0)]
    """,
    "stateful metrics": """
        class Worst(keras.metrics.Metric):
            def __init__(self):
                super().__init__(name="worst")
                self.worst = self.add_variable((), "zeros")
            def update_state(self, y_true, y_pred, sample_weight=None):
                self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))
            def result(self):
                return ops.convert_to_tensor(self.worst)
        def spread(y_true, y_pred):
            return ops.std(y_pred)
        model = network(1, "sigmoid")
        builtin = [
            keras.metrics.AUC(name="auc"),
            keras.metrics.F1Score(threshold=0.5),
            keras.metrics.R2Score(),
        ]
        model.compile("adam", "binary_crossentropy", metrics=[*builtin, Worst(), spread])
        out = fit(model, x, (y[:, None] > 0).astype("float32"), validation_split=0.3)
    """,
}


# Keras has `synchronized` only there.
@pytest.mark.parametrize("case", only_on(CASES, {"synchronized BatchNormalization": "tensorflow"}))
@pytest.mark.parity
@pytest.mark.wide_under("jax", "stateful metrics", "embedding and recurrence")
def test_model(cells, case):
    assert_parity(cells, CASES[case])


def test_averaged_weights_train_on(cells):
    """Stock Keras on JAX cannot: it leaves a weight and its average one array. So this copies."""
    body = """
        model = classifier(keras.optimizers.SGD(0.3, use_ema=True, ema_momentum=0.5))
        fit(model, x[:40], y[:40])
        {}
        model.evaluate(x[:40], y[:40], verbose=0)
        out = [variable.numpy() for variable in model.optimizer.variables]
        out.append(fit(model, x[:40], y[:40]))
    """
    run = on_cluster(cells, body.format(""), workers=1)
    wanted = on_one_process(body.format("model.set_weights(model.get_weights())"))
    assert_close(run.result()["out"], wanted)


def test_batch_normalization_leaves_the_ranks_equal(cells):
    body = """
        model = keras.Sequential(
            [keras.Input((6,)), layers.BatchNormalization(momentum=0.5), layers.Dense(2)]
        )
        model.compile(keras.optimizers.SGD(0.0), "mse")
        fit(model, x[:100], target[:100])
        out = model.layers[0].moving_mean.numpy()
        print([weight.tolist() for weight in model.get_weights()])
    """
    run = on_cluster(cells, body)
    assert_close(run.result()["out"], on_one_process(body))
    assert run.logs(0) == run.logs(1)


@only_tensorflow
def test_ranks_agree_on_randomness_except_inside_the_step(cells):
    run = cells.remote("""
        import random, keras, numpy as np, tensorflow as tf
        print(random.random(), np.random.rand(), np.random.default_rng().random())
        print(float(tf.random.uniform([])), float(keras.random.normal(())), list({"a", "b", "c"}))
        dropout = keras.layers.Dropout(0.5)
        draw = lambda: (tf.random.uniform([]), dropout(tf.ones(40), training=True))
        for value in tf.function(lambda: tf.distribute.get_strategy().run(draw))():
            print(value.numpy().tolist())
        augmented = tf.data.Dataset.range(3).map(lambda _: tf.random.uniform([]))
        epochs = [[float(value) for value in augmented] for _ in range(2)]
        print(epochs)
    """)
    same = [a == b for a, b in zip(*(run.logs(rank).splitlines() for rank in (0, 1)), strict=True)]
    assert same == [True, True, False, False, True]
    assert cells["epochs"][0] != cells["epochs"][1]
