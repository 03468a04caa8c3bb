"""Losses and steps that cannot be known to split by sample."""

import pytest

from tests.support import notices
from tests.support.parity import assert_parity, on_cluster


def custom_step(loss, decorator=""):
    return f"""
        class Custom(keras.Sequential):
            {decorator}
            def train_step(self, data):
                x, y = data
                with tf.GradientTape() as tape:
                    error = self(x, training=True) - y
                    loss = {loss}
                gradients = tape.gradient(loss, self.trainable_variables)
                self.optimizer.apply_gradients(zip(gradients, self.trainable_variables))
                self.tracker.update_state(loss)
                return {{"tracked": self.tracker.result(), "raw": loss}}
        model = Custom([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(2)])
        model.tracker = keras.metrics.Mean(name="tracked")
        model.compile(keras.optimizers.SGD(0.02))
        out = fit(model, x, target, batch_size=25)
    """


GAN = """
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.maker, self.judge = network(6, None), network(1, None)
            self.for_maker, self.for_judge = keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1)
            self.entropy = keras.losses.BinaryCrossentropy(from_logits=True)
        def learn(self, optimizer, part, loss):
            with tf.GradientTape() as tape:
                value = loss()
            optimizer.apply(tape.gradient(value, part.trainable_weights), part.trainable_weights)
            return value
        def train_step(self, real):
            noise, ones = tf.sin(9 * real), tf.ones_like(real[:, :1])
            both, labels = tf.concat([real, self.maker(noise)], 0), tf.concat([ones, 0 * ones], 0)
            judged = self.learn(
                self.for_judge, self.judge, lambda: self.entropy(labels, self.judge(both))
            )
            made = self.learn(
                self.for_maker,
                self.maker,
                lambda: self.entropy(ones, self.judge(self.maker(noise))),
            )
            return {"judge": judged, "maker": made}
    model = Gan()
    model.compile()
    out = fit(model, x, batch_size=25)
"""

CORRECTED = {
    "a bare mean, in a tf.function": custom_step("tf.reduce_mean(error**2)", "@tf.function"),
    "a bare sum": custom_step("tf.reduce_sum(error**2)"),
    "a mean over the replica count": custom_step(
        "tf.reduce_mean(error**2) / tf.distribute.get_strategy().num_replicas_in_sync"
    ),
    "two optimizers": GAN,
    "a loss that is not reduced": """
        model = network(2, None)
        model.compile(keras.optimizers.SGD(0.01), keras.losses.MeanSquaredError(reduction=None))
        out = fit(model, x, target)
    """,
    "Dice": """
        model = network(2, "sigmoid")
        model.compile(keras.optimizers.SGD(1.0), "dice")
        out = fit(model, x, (target > 0).astype("float32"), validation_split=0.2)
    """,
    "a contrastive loss": """
        def contrastive(y_true, y_pred):
            scores = ops.matmul(y_pred, ops.transpose(y_true))
            return ops.sparse_categorical_crossentropy(
                ops.arange(ops.shape(scores)[0]), scores, True
            )
        model = network(2, None, kernel_regularizer="l2")
        model.compile(keras.optimizers.SGD(0.3), contrastive)
        out = fit(model, x, target, batch_size=25)
    """,
    "add_loss of a sum": """
        class Sparsity(layers.Layer):
            def call(self, x):
                self.add_loss(0.01 * ops.sum(ops.abs(x)))
                return x
        model = keras.Sequential([keras.Input((6,)), layers.Dense(4), Sparsity(), layers.Dense(2)])
        model.compile("sgd", "mse")
        out = fit(model, x, target)
    """,
}

WHOLE = {
    "its gradient depends on several samples": custom_step("tf.math.reduce_std(error)"),
    "it clips gradients itself": custom_step("tf.reduce_mean(error**2)").replace(
        "zip(gradients,", "zip(tf.clip_by_global_norm(gradients, 50.0)[0],"
    ),
    "it updates the variable": """
        class Peak(layers.Layer):
            def build(self, shape):
                self.peak = self.add_weight((), "zeros", trainable=False, name="peak")
            def call(self, x):
                self.peak.assign(ops.maximum(self.peak, ops.max(x)))
                return x
        model = keras.Sequential([keras.Input((6,)), Peak(), layers.Dense(2)])
        model.compile("sgd", "mse")
        out = fit(model, x, target)
    """,
    "it fails on a smaller batch": """
        model = keras.Sequential(
            [keras.Input(batch_shape=(20, 3, 2)), layers.SimpleRNN(2, stateful=True)]
        )
        model.compile("sgd", "mse")
        out = fit(model, x[:100].reshape(100, 3, 2), target[:100])
    """,
}


@pytest.mark.parametrize("case", CORRECTED)
def test_it_is_corrected(cells, case):
    assert_parity(cells, CORRECTED[case])


@pytest.mark.parametrize("cause", WHOLE)
def test_what_does_not_split_is_computed_whole_and_named(cells, cause):
    assert_parity(cells, WHOLE[cause], notice=cause)


def test_randomness_does_not_alarm_the_probe(cells):
    body = """
        class Noisy(layers.Layer):
            def call(self, x):
                return x + tf.random.normal(tf.shape(x)) * tf.random.uniform(tf.shape(x))
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), Noisy()]
        model = keras.Sequential(
            [keras.Input((6,)), *stack, layers.GaussianNoise(1), layers.Dense(2)]
        )
        model.compile("adam", "mse")
        fit(model, x, target)
        out = int(model.optimizer.iterations.numpy())
    """
    run = on_cluster(cells, body)
    assert run.result()["out"] == 12
    (notice,) = notices(run).splitlines()
    assert notice.startswith("BatchNormalization uses")
