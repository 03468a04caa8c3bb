"""Running one program in this process with stock Keras, and on the cluster, and comparing."""

from textwrap import dedent

import dask.config
import numpy as np
import pytest

from tests.support import Cells, notices

TOLERANCE = 1e-4

# 101 rows in batches of 20: the last batch has one row, fewer than there are ranks.
PRELUDE = """
import keras, numpy as np, tensorflow as tf
from keras import layers, ops

keras.utils.set_random_seed(1)
rng = np.random.default_rng(0)
x = rng.normal(size=(101, 6)).astype("float32")
y = (x[:, 0] > 0).astype("int32") + (x[:, 1] > 0.5)
target = (x[:, :2] * x[:, 2:4]).astype("float32")
tokens = rng.integers(0, 9, (101, 5)) * (np.arange(5) < rng.integers(1, 6, (101, 1)))
SPARSE = "sparse_categorical_crossentropy"

def network(outputs=3, activation="softmax", **options):
    hidden = layers.Dense(8, "tanh", **options)
    return keras.Sequential([keras.Input((6,)), hidden, layers.Dense(outputs, activation)])

def classifier(optimizer=None, **options):
    model = network()
    model.compile(optimizer or keras.optimizers.SGD(0.3), SPARSE, metrics=["accuracy"], **options)
    return model

def fit(model, *data, **options):
    batched = {"batch_size": 20} if len(data) > 1 or isinstance(data[0], np.ndarray) else {}
    history = model.fit(*data, **batched | {"epochs": 2, "shuffle": False, "verbose": 0} | options)
    return {"history": history.history, "weights": model.get_weights()}

def pairs(size=20):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(size)
"""


def program(body):
    """Inside a function, so that only `out` travels back."""
    lines = (PRELUDE + dedent(body) + "\nreturn out").splitlines()
    return "\n".join(["def program():", *(f"    {line}" for line in lines), "out = program()"])


def skip_if_stock_keras_refuses(body):
    from nbcluster.keras_compat import BACKEND, VERSION

    if BACKEND == "torch" and VERSION < (3, 16) and "steps_per_execution" in body:
        pytest.skip("Keras had no steps_per_execution on PyTorch")


def on_one_process(body):
    import keras

    namespace = Cells(None)
    try:
        namespace.local(program(body))
    finally:
        keras.utils.clear_session(free_memory=False)
    return namespace["out"]


def on_cluster(cells, body, devices=1, **flags):
    with dask.config.set({"nbcluster.cpu-devices": devices}):
        return cells.start(program(body) + "\ndel program", **flags)


def assert_close(found, wanted, tolerance=TOLERANCE, path="out"):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), path
        for key in wanted:
            assert_close(found[key], wanted[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(wanted, list | tuple):
        assert len(found) == len(wanted), path
        for index, pair in enumerate(zip(found, wanted, strict=True)):
            assert_close(*pair, tolerance, f"{path}[{index}]")
    else:
        assert np.shape(found) == np.shape(wanted), path
        np.testing.assert_allclose(
            found, wanted, tolerance, tolerance, equal_nan=False, err_msg=path
        )


def assert_parity(cells, body, *, notice=None, tolerance=TOLERANCE, **flags):
    """`notice` is part of what the run must say. Otherwise it must say nothing."""
    run = on_cluster(cells, body, **flags)
    wanted = on_one_process(body)
    found = run.result(150)["out"]
    assert notice in notices(run) if notice else notices(run) == "", notices(run)
    assert_close(found, wanted, tolerance)
    return run
