"""Tutorial code, hand-written loops, and several devices."""

import pytest

from tests.support import in_ci
from tests.support.parity import assert_parity
from tests.trainer.backends.tensorflow.test_split_check import CORRECTED, GAN
from tests.trainer.keras.test_inputs import ARRAYS


def own_loop(loss):
    return f"""
        strategy = tf.distribute.get_strategy()
        model, optimizer = network(), keras.optimizers.SGD(0.3, global_clipnorm=0.3)
        each = keras.losses.SparseCategoricalCrossentropy(reduction=None)
        accuracy = keras.metrics.SparseCategoricalAccuracy()

        def step(batch):
            x, y = batch
            with tf.GradientTape() as tape:
                guess = model(x, training=True)
                loss = {loss}
            optimizer.apply(
                tape.gradient(loss, model.trainable_variables), model.trainable_variables
            )
            accuracy.update_state(y, guess)
            return loss

        @tf.function
        def distributed_step(batch):
            return strategy.reduce("SUM", strategy.run(step, args=(batch,)), axis=None)

        data = strategy.experimental_distribute_dataset(pairs(25))
        losses = [float(distributed_step(batch)) for _ in range(2) for batch in data]
        out = {{"weights": model.get_weights(), "accuracy": float(accuracy.result())}}
    """


GUIDE_LOOP = own_loop("tf.nn.compute_average_loss(each(y, guess))") + "    out['losses'] = losses"


def test_the_tutorial_runs_unchanged_on_all_workers(cells):
    cells.remote("""
        import numpy as np, tensorflow as tf
        tf.keras.backend.clear_session()
        strategy = tf.distribute.MirroredStrategy()
        replicas = strategy.num_replicas_in_sync
        is_real = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        is_the_runs = (
            strategy is tf.distribute.MultiWorkerMirroredStrategy() is tf.distribute.get_strategy()
        )
        x = np.linspace(-1, 1, 64, dtype="float32")[:, None]
        train_dataset = tf.data.Dataset.from_tensor_slices((x, 3 * x)).shuffle(64).batch(16)
        with strategy.scope():
            model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
            model.compile(tf.keras.optimizers.SGD(0.5), "mse")
        model.fit(train_dataset, epochs=5)
    """)
    assert (cells["replicas"], cells["is_real"], cells["is_the_runs"]) == (2, True, True)
    assert cells["model"].get_weights()[0].item() == pytest.approx(3, abs=0.05)


def test_the_guides_own_loop(cells):
    assert_parity(cells, GUIDE_LOOP)


def test_an_own_loop_with_a_keras_loss(cells):
    body = own_loop("keras.losses.SparseCategoricalCrossentropy()(y, guess)")
    assert_parity(cells, body + "    out['losses'] = losses", workers=3)


def test_an_own_loop_with_a_bare_mean_is_corrected(cells):
    assert_parity(cells, own_loop("tf.reduce_mean(each(y, guess))"), notice="averaged, not summed")


def test_a_step_that_is_given_another_loss_is_probed_again(cells):
    body = own_loop("combine(each(y, guess))").replace(
        "        losses = [float(distributed_step(batch)) for _ in range(2) for batch in data]",
        """        for combine in (tf.nn.compute_average_loss, tf.reduce_mean):
            traced = tf.function(distributed_step.python_function)
            losses = [float(traced(batch)) for batch in data]""",
    )
    assert_parity(cells, body.replace(", global_clipnorm=0.3", ""), notice="averaged, not summed")


def test_a_gradient_tape_loop_without_strategy_run(cells):
    body = """
        model, optimizer = network(2, None), keras.optimizers.Adam(0.01)
        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = keras.losses.MeanSquaredError()(target, model(x))
            optimizer.apply(
                tape.gradient(loss, model.trainable_variables), model.trainable_variables
            )
            return loss
        out = [[float(step()) for _ in range(3)], model.get_weights()]
    """
    assert_parity(cells, body)


LAYOUTS = {
    "mirrored": {"strategy": "mirrored", "workers": 1, "devices": 3},
    "two by two": {"workers": 2, "devices": 2},
}
PROGRAMS = {"fit": ARRAYS, "gan": GAN, "dice": CORRECTED["Dice"], "own loop": GUIDE_LOOP}
# Once the batch's size is open, the loss asserts its arguments' shapes.
PROGRAMS["an assertion in the step"] = """
    model = keras.Sequential([keras.Input((5,)), layers.Embedding(9, 3, mask_zero=True)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    out = fit(model, tokens, tokens % 3)
"""


@pytest.mark.parametrize("program", in_ci(PROGRAMS, "fit", "own loop", "an assertion in the step"))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parity
def test_several_devices(cells, layout, program):
    run = assert_parity(cells, PROGRAMS[program], **LAYOUTS[layout])
    assert len(run._tracker.record.ranks[0].devices) == LAYOUTS[layout]["devices"]


def test_the_strategy_none_leaves_each_rank_on_its_own(cells):
    body = ARRAYS + "assert not tf.distribute.has_strategy()"
    assert_parity(cells, body, strategy="none")
