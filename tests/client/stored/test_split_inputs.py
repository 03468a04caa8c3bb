"""`--resume` and forks of a run whose input is split, on another number of workers."""

import pytest

from tests.client.stored.cells import assert_equal_weights, finish, notebook, result
from tests.support import notices

pytestmark = [pytest.mark.usefixtures("every_epoch"), pytest.mark.wide]

PIPELINES = """
rows = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda a, b: (2 * a, b + 1))
noise = keras.layers.GaussianNoise(0.1, seed=2)
def jitter(a, b):
    return noise(a, training=True), b
def mix(a, b):
    return a - tf.reduce_mean(a, 0), b
own = rows.map(jitter).shuffle(96, seed=3).batch(16)
turns = rows.shuffle(96, seed=3).batch(16).map(jitter).map(mix)
cached = rows.cache().shuffle(96, seed=3).batch(16)
"""
FIT = "model.fit({}, epochs={}, verbose=0)"


@pytest.mark.parametrize(
    ("name", "is_plain", "before", "after"),
    [("own", False, 2, 1), ("own", True, 1, 2), ("turns", True, 2, 3), ("cached", False, 1, 2)],
)
def test_it_goes_on_as_an_unbroken_run(cluster, folder, name, is_plain, before, after):
    def train(epochs, **flags):
        cells = notebook(cluster)
        cells.local(PIPELINES * is_plain)
        source = PIPELINES * (not is_plain) + FIT.format(name, epochs)
        return finish(cells, source, **flags), cells["model"]

    _, unbroken = train(4, seed=5, workers=1)
    short, _ = train(2, seed=5, name="short", workers=before)
    assert_equal_weights(result(short.fork(1, epochs=4))["model"], unbroken, 1e-5)
    run, model = train(4, resume="short", workers=after)
    assert_equal_weights(model, unbroken, 1e-5)
    assert "may differ" not in notices(run)
