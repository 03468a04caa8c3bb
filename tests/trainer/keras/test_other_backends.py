"""`--framework`, and notebooks whose Keras has different back ends."""

import numpy as np
import pytest

from nbcluster import ClusterError, ClusterWarning, RemoteError
from tests.support import Kernel, notices
from tests.support.parity import assert_close
from tests.trainer.backends.jax.cells import DISTRIBUTION

pytestmark = pytest.mark.torch

TRAINS = """
import keras, numpy as np
class Doubled(keras.layers.Layer):
    def call(self, inputs):
        return 2 * inputs
def squared(wanted, found):
    return keras.ops.square(wanted - found)
x = np.linspace(0, 1, 40, dtype="float32").reshape(20, 2)
dense = keras.layers.Dense(2, kernel_initializer="ones", name="wide")
model = keras.Sequential([keras.Input((2,)), Doubled(), dense])
model.compile(keras.optimizers.SGD(0.05, momentum=0.5), squared)
history = model.fit(x, x, batch_size=7, epochs=2, shuffle=False, verbose=0)
backend = keras.backend.backend()
"""
OWN_SHAPE = "own = dense.kernel.value.addressable_data(0).shape"


def test_notebooks_with_three_back_ends_share_a_cluster(cluster, cells, tmp_path):
    cells.remote(TRAINS)
    with Kernel(tmp_path) as first, Kernel(tmp_path, KERAS_BACKEND="torch") as second:
        kernels = {"jax": first, "torch": second}
        for kernel in kernels.values():
            kernel.run(f"%load_ext nbcluster\n%cluster connect {cluster.client.scheduler.address}")
        # As in Keras's own examples.
        starts = {"jax": 'import os\nos.environ["KERAS_BACKEND"] = "jax"', "torch": ""}
        replies = {b: kernels[b].start(f"%%cluster -n 2\n{starts[b]}{TRAINS}") for b in kernels}
        for backend, kernel in kernels.items():
            assert kernel.read(replies[backend]).status == "ok", replies[backend].traceback
            assert kernel.value("(backend, keras.backend.backend())") == (backend, backend)
            found = kernel.value("model.predict(x, verbose=0).tolist()")
            np.testing.assert_allclose(found, cells["model"](cells["x"]), atol=1e-5)


@pytest.mark.parametrize("framework", ["jax", pytest.param("torch", marks=pytest.mark.wide)])
def test_a_model_of_another_back_end_comes_back_in_the_notebooks(cells, every_epoch, framework):
    cells.local(TRAINS + "model.fit(x, x, batch_size=7, shuffle=False, verbose=0)")
    wanted = cells["model"].get_weights()
    with pytest.raises(RemoteError, match=f"made on tensorflow cannot be rebuilt on {framework}"):
        cells.remote("model.summary()", framework=framework)

    run = cells.remote(TRAINS, framework=framework, name="other")
    assert (cells["backend"], cells["history"].model) == (framework, cells["model"])
    assert "`dense` (Dense; it cannot be pickled" in notices(run)
    cells.local("model.fit(x, x, batch_size=7, shuffle=False, verbose=0)")
    np.testing.assert_allclose(cells["model"].get_weights()[0], wanted[0], atol=1e-5)

    longer = TRAINS.replace("epochs=2", "epochs=3")
    with pytest.raises(ClusterError, match=f"trained with --framework {framework}"):
        cells.start(longer, resume="other", framework="tensorflow")
    cells.remote(longer, resume="other")
    assert cells["backend"] == framework
    np.testing.assert_allclose(cells["model"].get_weights()[0], wanted[0], atol=1e-5)


@pytest.mark.wide
def test_so_does_one_that_is_split_between_the_ranks(cells):
    cells.local(TRAINS)
    wanted = cells.pop("model").get_weights()
    run = cells.remote(DISTRIBUTION + TRAINS + OWN_SHAPE, framework="jax")
    assert "`model`" not in notices(run), notices(run)
    assert cells["own"] == (2, 1)
    assert_close(cells["model"].get_weights(), wanted)


def test_one_that_cannot_be_loaded_here_is_kept_as_a_file(cells, folder):
    source = """
        import keras
        class OnlyJax(keras.layers.Layer):
            def __init__(self, **options):
                super().__init__(**options)
                self.mask = keras.ops.ones(2).at[0].set(0)
            def call(self, inputs):
                return inputs * self.mask
        model = keras.Sequential([keras.Input((2,)), OnlyJax(), keras.layers.Dense(1)], name="net")
        answer = 42
    """
    with pytest.warns(ClusterWarning, match=r"(?s)cannot load the model net .* is in net-1.keras"):
        cells.remote(source, framework="jax")
    assert (cells["answer"], (folder / cells["model"]).is_file()) == (42, True)


@pytest.mark.wide
def test_none_sets_up_nothing_and_says_nothing(cells):
    cells.remote("import keras")
    source = "import tensorflow as tf; replicas = tf.distribute.get_strategy().num_replicas_in_sync"
    run = cells.remote(source, framework="none", workers=2)
    assert (cells["replicas"], notices(run)) == (1, "")
