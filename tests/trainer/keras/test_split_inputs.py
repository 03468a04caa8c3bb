"""Each rank prepares only its share of an input, and the weights are still one process's."""

from textwrap import dedent, indent

import pytest

from tests.support import BACKEND, Cells, every_backend, in_ci, notices
from tests.support.parity import PRELUDE, assert_close, assert_parity, on_cluster, on_one_process
from tests.trainer.keras.input_cases import CASES, COUNTING, HALF, LOADERS

pytestmark = every_backend

# The order of a pass before `fit`, and of one after it, must be one process's too.
TRAIN = """
def labels():
    is_dataset = isinstance(data, tf.data.Dataset)
    return [batch[1].numpy() for batch in data] if is_dataset else []

def decoded():
    path = f"{tally}-{os.getpid()}"
    return os.path.getsize(path) if os.path.exists(path) else 0

keras.utils.set_random_seed(1)
model = classifier()
if is_built:
    model.train_on_batch(x[:20], y[:20])
out = {"before": labels() if peeks else []}
start = decoded()
out["fit"] = fit(model, data, epochs=3, **options)
count = decoded() - start
out["after"] = labels()
out = out, count
"""

wide = pytest.mark.wide


def setting(tmp_path, peeks=False, options=None, is_built=False):
    values = str(tmp_path / "tally"), peeks, options or {}, is_built
    return f"tally, peeks, options, is_built = {values!r}\n{COUNTING}"


def assert_split(run, found, wanted, rows, obstacle=None):
    assert_close(found[0], wanted[0])
    assert notices(run) == ""
    named = run._tracker.record.progress.input_obstacle
    assert obstacle in (named or "") if obstacle else named is None, named
    # A checkpoint has the checksums of one whole batch.
    extra = found[1] - rows
    if BACKEND == "tensorflow":
        assert extra in ((0, 10) if rows == HALF else (0,))
    else:
        # The model is built from a first batch, and tf.data reads ahead of that.
        assert 0 <= extra <= 100


def from_a_plain_cell(cells, source, train):
    """The run, what it found, and what one process finds."""
    alone = Cells(None)
    alone.local(PRELUDE + source + train)
    cells.local(PRELUDE + source)
    run = cells.start(train)
    return run, run.result(150)["out"], alone["out"]


@pytest.mark.parametrize(("source", "rows", "obstacle", "settings"), CASES)
def test_a_rank_decodes_only_its_share(cells, tmp_path, source, rows, obstacle, settings):
    body = f"{setting(tmp_path, **settings)}\n{source}\n{TRAIN}"
    run = on_cluster(cells, body)
    wanted = on_one_process(body)
    assert_split(run, run.result(150)["out"], wanted, rows, obstacle)


@pytest.mark.parametrize(
    ("source", "rows", "obstacle", "settings"),
    [
        pytest.param(*each.values, id=each.id, marks=[*each.marks, wide] if number else [])
        for number, each in enumerate(CASES)
        if "PyDataset" not in each.id
    ],
)
@pytest.mark.wide_under("jax")
def test_so_it_does_of_a_plain_cells_dataset(cells, tmp_path, source, rows, obstacle, settings):
    outcome = from_a_plain_cell(cells, setting(tmp_path, **settings) + source, TRAIN)
    assert_split(*outcome, rows, obstacle)


# Keras's loaders have no place to count in, so this counts the rows that leave each rank's decoder.
COUNT_OWN_ROWS = """
import sys
if split := sys.modules.get("nbcluster.trainer.tf_io.pushdown.split"):
    original = split._OwnRows._batch
    def counted(reader, raw, tensors, bounds):
        note(np.zeros((len(tensors[0]), 1)))
        return original(reader, raw, tensors, bounds)
    split._OwnRows._batch = counted
try:
{}
finally:
    if split:
        split._OwnRows._batch = original
    original = split = counted = None
"""


@pytest.mark.parametrize("is_plain", [pytest.param(False, marks=wide), True])
@pytest.mark.parametrize("loader", in_ci(LOADERS, "images"))
def test_keras_loaders(cells, tmp_path, loader, is_plain):
    source = setting(tmp_path) + dedent(LOADERS[loader])
    train = COUNT_OWN_ROWS.format(indent(TRAIN, "    "))
    if is_plain:
        run, found, wanted = from_a_plain_cell(cells, source, train)
    else:
        run = on_cluster(cells, source + train)
        wanted, found = on_one_process(source + train), run.result(150)["out"]
    assert_split(run, found, wanted, HALF)


@wide
@pytest.mark.parametrize(("workers", "devices"), [(3, 1), (2, 2)])
def test_odd_batches_validation_and_predict(cells, tmp_path, workers, devices):
    body = setting(tmp_path) + dedent("""
        def jitter(row, label):
            return row + tf.random.normal([6]), label
        def mix(rows, labels):
            return rows - tf.reduce_mean(rows, 0), labels
        own = rows().map(decode).shuffle(30, seed=1).map(jitter).batch(33)
        cached = rows().map(decode).cache().shuffle(30, seed=1).repeat().batch(30)
        out = [fit(classifier(), cached, steps_per_epoch=3)]
        for data in (own, own.map(mix), Rows()):
            model = classifier()
            out += [fit(model, data, validation_data=data), model.evaluate(data, verbose=0)]
            out += [model.predict(data, verbose=0), model.predict(data, steps=2, verbose=0)]
    """)
    assert_parity(cells, body, workers=workers, devices=devices)


@wide
def test_any_range_of_rows_is_right(cells):
    """As --balance asks for."""
    cells.remote("""
        def ranges():
            import keras, numpy as np, tensorflow as tf
            from itertools import combinations
            from nbcluster.trainer.keras.epoch_iterator import EpochIterator
            model = keras.Sequential([keras.layers.Identity()])
            model.compile(loss="mse")
            model.make_test_function()
            data = tf.data.Dataset.range(6).map(lambda i: (2 * i, i)).batch(6)
            batch = next(EpochIterator(model.test_function.seam, data).source.epoch())
            assert batch.raw_checksums
            pairs = combinations(range(7), 2)
            return {pair: np.asarray(batch.rows(*pair)[0]).tolist() for pair in pairs}
        found = ranges()
        assert all(rows == list(range(2 * a, 2 * b, 2)) for (a, b), rows in found.items())
    """)
    assert len(cells["found"]) == 21


@wide
def test_a_state_that_is_found_too_late_is_named(cells, tmp_path):
    body = setting(tmp_path) + dedent("""
        calls = np.zeros(1)
        def drift(row):
            np.add(calls, 1, out=calls)
            return row + np.float32(calls[0])
        def prepare(row, label):
            return tf.ensure_shape(tf.numpy_function(drift, [row], tf.float32), [6]), label
        out = fit(classifier(), rows().map(prepare).batch(20))
    """)
    run = on_cluster(cells, body)
    run.result(150)
    assert "each rank has called it for only its own rows" in notices(run)


@wide
def test_an_error_in_another_ranks_turn_is_raised_on_all(cells, tmp_path):
    body = setting(tmp_path) + dedent("""
        class Broken(Rows):
            def __getitem__(self, i):
                return super().__getitem__(i) if i != 4 else 1 / 0
        try:
            fit(classifier(), Broken())
        except ZeroDivisionError:
            out = fit(classifier(), Broken(), steps_per_epoch=4, epochs=1)["history"]
    """)
    assert len(on_cluster(cells, body).result(150)["out"]["loss"]) == 1
