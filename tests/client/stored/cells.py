"""One training, as a cell and as the same schedule in this process."""

import re
import warnings

import numpy as np

import nbcluster
from tests.support import PATIENCE, Cells

SETUP = """
import keras, nbcluster, numpy as np, tensorflow as tf
x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
y = x @ np.arange(4, dtype="float32")[:, None]
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96, seed=3).batch(16)

class Doubled(keras.layers.Layer):
    def call(self, inputs):
        return 2 * inputs

def build(units=8, optimizer="adam"):
    def dense(units, seed, **more):
        initializer = keras.initializers.GlorotUniform(seed)
        return keras.layers.Dense(units, kernel_initializer=initializer, **more)
    model = keras.Sequential(
        [keras.Input((4,)), dense(units, 1, activation="tanh"), Doubled(), dense(1, 2)]
    )
    model.compile(keras.optimizers.get(optimizer), "mse")
    model.optimizer.learning_rate = 0.01
    return model
"""


def result(run):
    with warnings.catch_warnings(action="ignore", category=nbcluster.ClusterWarning):
        return run.result(PATIENCE)


def in_one_process(epochs, rates):
    """`rates` has the learning rate from each epoch on at which it changes."""
    exec(SETUP, names := {})
    model = names["build"]()
    schedule = names["keras"].callbacks.LearningRateScheduler(lambda at, now: rates.get(at, now))
    history = model.fit(
        names["data"], epochs=epochs, verbose=0, shuffle=False, callbacks=[schedule]
    )
    return model, history.history["loss"]


def assert_equal_weights(model, expected, tolerance=0):
    for ours, theirs in zip(
        (*model.variables, *model.optimizer.variables),
        (*expected.variables, *expected.optimizer.variables),
        strict=True,
    ):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, atol=tolerance)


def curve(run, key="train/epoch_loss"):
    assert [step for step, _ in run.scalars[key]] == list(range(len(run.scalars[key])))
    return [value for _, value in run.scalars[key]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def modules_named_in(folder):
    """Ours. The cell's own text may use the public names."""
    found = (re.findall(rb"nbcluster\.([a-z_]+)", data) for data in contents(folder).values())
    return {name.decode() for names in found for name in names} - set(nbcluster.__all__)


def steered(controls, epochs=4):
    """A `fit` whose rank 0 gets each control just before the step of that number."""
    return f"""
class Steers(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs):
        from nbcluster.protocol.controls import Set, Stop
        control = {controls!r}.get(int(self.model.optimizer.iterations))
        if control and nbcluster.rank() == 0:
            self.model.train_function.seam.cell.controls._inbox.put(eval(control))
history = model.fit(data, epochs={epochs}, verbose=0, callbacks=[Steers()]).history
del Steers
"""


def notebook(cluster):
    cells = Cells(cluster)
    cells.local(f"{SETUP}\nmodel = build()")
    return cells


def finish(cells, *arguments, **flags):
    result(run := cells.start(*arguments, **flags))
    return cells.finish(run)
