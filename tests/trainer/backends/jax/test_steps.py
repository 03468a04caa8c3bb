"""Under JAX a step is compiled for the whole batch, so nothing in it needs to split by sample."""

import pytest

from nbcluster import ClusterError, RemoteError
from tests.support import in_ci
from tests.support.parity import assert_parity, on_cluster

pytestmark = pytest.mark.backends("jax")

CUSTOM_STEP = """
import jax
class Clipped(keras.Sequential):
    def train_step(self, state, data):
        weights, others, of_optimizer, of_metrics = state
        def loss_of(weights):
            found, after = self.stateless_call(weights, others, data[0], training=True)
            keep = data[1][:, :1] > 0
            return ops.sum(keep * (found - data[1]) ** 2) / (1 + ops.sum(keep)), after
        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
        gradients = [ops.clip(each, -0.05, 0.05) for each in gradients]
        weights, of_optimizer = self.optimizer.stateless_apply(of_optimizer, gradients, weights)
        logs = {"own": loss, "worst": ops.max(data[1])}
        return logs, (weights, others, of_optimizer, of_metrics)
model = Clipped([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(2)])
model.compile(keras.optimizers.Adam(0.05))
out = fit(model, x, target, batch_size=23)
"""
CASES = {
    "a custom step that clips and divides by a total": CUSTOM_STEP,
    "batch normalization, dropout and a contrastive loss": """
        def contrastive(_, found):
            alike = found @ ops.transpose(found)
            return ops.logsumexp(alike, 1) - ops.diagonal(alike)
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(4)]
        model = keras.Sequential([keras.Input((6,)), *stack])
        model.compile(keras.optimizers.SGD(0.05), contrastive)
        out = fit(model, x, y, batch_size=23, validation_data=(x, y))
    """,
    "convolution and attention": """
        images = rng.normal(size=(47, 6, 6, 2))
        given = keras.Input((6, 6, 2))
        rows = layers.Reshape((4, 3))(layers.MaxPooling2D()(layers.Conv2D(3, 3)(given)))
        mixed = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(rows, rows) + rows)
        model = keras.Model(given, layers.Dense(3, "softmax")(layers.Flatten()(mixed)))
        model.compile(keras.optimizers.SGD(0.1), SPARSE, metrics=["accuracy"])
        out = fit(model, images, y[:47], batch_size=21)
    """,
    "a state for each row": """
        given = keras.Input(batch_shape=(5, 3, 2))
        model = keras.Model(given, layers.SimpleRNN(2, stateful=True)(given))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        rows = x[:20].reshape(20, 3, 2)
        out = fit(model, rows, target[:20], batch_size=5)
        out["predict"] = model.predict(rows, batch_size=5, verbose=0)
    """,
    "a callback that changes a weight in every step": """
        model = classifier()
        class Halve(keras.callbacks.Callback):
            def on_train_batch_end(self, batch, logs):
                bias = self.model.layers[0].bias
                bias.assign(bias / 2)
        halve = Halve()
        out = [fit(model, x, y, callbacks=[halve]), model.train_on_batch(x, y), fit(model, x, y)]
    """,
}


@pytest.mark.parametrize("case", in_ci(CASES, *list(CASES)[:2]))
def test_it_is_one_process(cells, case):
    assert_parity(cells, CASES[case])


@pytest.mark.parametrize(
    ("workers", "devices"), [(2, 2), pytest.param(1, 3, marks=pytest.mark.wide)]
)
def test_also_on_several_devices_of_which_some_get_only_padding(cells, workers, devices):
    body = CASES["convolution and attention"]
    assert_parity(cells, body, workers=workers, devices=devices)


AUGMENTED = """
    images = rng.random((30, 6, 6, 1)).astype("float32")
    stack = [{}, layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6, 6, 1)), *stack])
    model.compile(keras.optimizers.SGD(0.1), SPARSE)
    out = fit(model, images, y[:30], batch_size=15)
"""
ROTATION = "layers.RandomRotation(0.1, name='turn')"
MORE = "layers.RandomZoom(0.2), layers.RandomTranslation(0.2, 0.2), layers.RandomShear(0.2)"


@pytest.mark.parametrize(
    "stack", [ROTATION, pytest.param(MORE, marks=pytest.mark.wide)], ids=["rotation", "more"]
)
def test_augmentation_that_keras_does_not_compile_is_split(cells, stack):
    assert_parity(cells, AUGMENTED.format(stack))


@pytest.mark.wide
def test_beside_a_layer_of_ones_own_it_is_named(cells):
    body = AUGMENTED.format(f"{ROTATION}, layers.Lambda(lambda rows: 2 * rows)")
    assert_parity(cells, body, notice="Keras does not compile the layer turn")


def test_ranks_with_other_shapes_do_not_mix_their_data(cells):
    body = """
        import nbcluster
        model = keras.Sequential([layers.GlobalAveragePooling1D(), layers.Dense(3, "softmax")])
        model.compile("sgd", SPARSE)
        out = fit(model, np.ones((101, 2 + nbcluster.rank(), 4)), y)
    """
    with pytest.raises(RemoteError, match="needs all ranks"):
        on_cluster(cells, body).result(150)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ({"balance": True}, "--balance"),
        ({"sync_every": 4}, "--sync-every"),
        ({"compress": "fp16"}, "--compress"),
        ({"sync_every": 4, "outer_optimizer": True}, "--outer-optimizer"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(cells, flags, name):
    with pytest.raises(ClusterError, match=f"{name} cannot be used with JAX"):
        cells.start("import keras", **flags)
