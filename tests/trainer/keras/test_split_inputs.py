"""Each rank prepares only its share of an input, and the weights are still one process's."""

from textwrap import dedent, indent

import pytest

from tests.support import BACKEND, Cells, every_backend, in_ci, notices
from tests.support.parity import PRELUDE, assert_close, assert_parity, on_cluster, on_one_process

pytestmark = every_backend

# `decode` and `note` count rows in a file, since counting in a variable would be a state.
COUNTING = """
import os, tempfile
x, y = x[:100], y[:100]
folder = tempfile.mkdtemp(dir=os.path.dirname(tally))

def note(rows):
    with open(f"{tally}-{os.getpid()}", "a") as file:
        file.write("." * (len(rows) if rows.ndim > 1 else 1))
    return rows

def decode(row, *rest):
    noted = tf.numpy_function(note, [row], row.dtype)
    noted.set_shape(row.shape)
    return (noted, *rest)

def rows():
    return tf.data.Dataset.from_tensor_slices((x, y))

def shards():
    for number, part in enumerate(np.array_split(np.c_[x, y].astype("float32"), 3)):
        with tf.io.TFRecordWriter(f"{folder}/{number}") as file:
            for row in part:
                file.write(row.tobytes())
    return tf.data.Dataset.list_files(f"{folder}/*", seed=2)

def parse(record):
    row = tf.ensure_shape(tf.io.decode_raw(record, tf.float32), [7])
    return decode(row[:6], row[6])

class Rows(keras.utils.PyDataset):
    def __len__(self):
        return 5
    def __getitem__(self, i):
        return note(x[20 * i : 20 * i + 20]).astype("float64"), y[20 * i : 20 * i + 20]
"""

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
out = {"before": labels() if peeks else []}
start = decoded()
out["fit"] = fit(model, data, epochs=3, **options)
count = decoded() - start
out["after"] = labels()
out = out, count
"""

# The rows that rank 0 decodes in three epochs of five batches. Its turns are batches 0, 1 and 3.
HALF, TURNS, ALL = 150, 180, 300
# Keras reads two batches of a PyDataset to learn their shapes, or one to build the model.
PROBE = 40 if BACKEND == "tensorflow" else 20
wide = pytest.mark.wide


def case(name, source, rows, *marks, obstacle=None, **settings):
    return pytest.param(dedent(source), rows, obstacle, settings, id=name, marks=marks)


CASES = [
    case(
        "random maps on either side of a shuffle and of the batch",
        """
        def jitter(row, label):
            return row + tf.random.normal([6]), label
        def scale(rows, labels):
            return rows * tf.random.uniform([]) - x.mean(0), labels
        data = rows().map(decode).map(jitter).shuffle(50, seed=1).batch(20).map(scale)
        """,
        HALF,
        peeks=True,
    ),
    case(
        "a Keras layer and a map that mixes rows",
        """
        noise = layers.GaussianNoise(0.5, seed=3)
        def mix(rows, labels):
            return noise(rows - tf.reduce_mean(rows, 0), training=True), labels
        data = rows().shuffle(50, seed=1).map(decode).batch(20).map(mix)
        """,
        TURNS,
        # On the others, stock Keras cannot run this layer inside tf.data.
        pytest.mark.backends("tensorflow"),
    ),
    case(
        "a map inside an interleave",
        """
        def records(path):
            return tf.data.TFRecordDataset(path).map(parse)
        data = shards().interleave(records, 2, 3, num_parallel_calls=2).batch(20)
        """,
        HALF,
    ),
    case(
        "an interleave whose order follows from its threads",
        """
        def records(path):
            return tf.data.TFRecordDataset(path).map(parse)
        data = shards().interleave(records, num_parallel_calls=1).batch(20)
        """,
        HALF,
        wide,
    ),
    case(
        "a cache of shuffled rows",
        "data = rows().shuffle(30, seed=2).map(decode).cache().shuffle(50, seed=1).batch(20)",
        64,
    ),
    case("a PyDataset", "data = Rows()", TURNS + PROBE, options={"class_weight": {0: 2.0, 1: 1.0}}),
    case(
        "a PyDataset with a generator",
        """
        class Noisy(Rows):
            def __getitem__(self, i):
                rows, labels = super().__getitem__(i)
                return rows + rng.normal(size=6), labels
        data = Noisy()
        """,
        ALL + PROBE,
        wide,
        obstacle="`__getitem__` of `Noisy` draws from a random generator",
    ),
    case(
        "a PyDataset with a state that only a call shows",
        """
        class Counting(Rows):
            calls = np.zeros(1, int)
            def __getitem__(self, i):
                np.add(self.calls, 1, out=self.calls)
                return super().__getitem__((self.calls[0] * 2) % 5)
        data = Counting()
        """,
        ALL + PROBE,
        wide,
        obstacle="changes a random generator or a value",
    ),
    case("a shuffled PyDataset", "data = Rows()", TURNS + PROBE, wide, options={"shuffle": True}),
    case("a PyDataset with threads", "data = Rows(workers=2)", TURNS + PROBE, wide),
    case(
        "a map after an interleave",
        "data = shards().interleave(tf.data.TFRecordDataset, 2).map(parse).batch(20)",
        HALF,
        wide,
    ),
    case(
        "a cache of batches",
        "data = rows().shuffle(30, seed=2).map(decode).batch(20).cache().shuffle(5, seed=1)",
        60,
        wide,
    ),
    case(
        "a cache that is already full",
        "data = rows().shuffle(30, seed=2).map(decode).cache().batch(20)",
        0,
        wide,
        peeks=True,
    ),
    case(
        "class weights and a fixed batch size",
        "data = rows().map(decode).batch(20, drop_remainder=True)",
        HALF,
        wide,
        options={"class_weight": {0: 2.0, 1: 1.0}},
    ),
    case(
        "zip, skip, take, repeat and seeds from a dataset",
        """
        def jitter(pair, seed):
            return pair[0] + tf.random.stateless_normal([6], [seed, 0]), pair[1]
        seeds = tf.data.Dataset.random(3, rerandomize_each_iteration=True)
        part = rows().shuffle(9, seed=1).map(decode).skip(10).take(50).repeat(2)
        data = tf.data.Dataset.zip((part, seeds)).map(jitter).batch(20)
        """,
        HALF,
        wide,
    ),
    case(
        "tf.py_function",
        """
        def eager(row):
            return tf.constant(note(row.numpy()))
        def prepare(row, label):
            return tf.ensure_shape(tf.py_function(eager, [row], tf.float32), [6]), label
        data = rows().map(prepare, num_parallel_calls=2).batch(20)
        """,
        HALF,
        wide,
    ),
    case(
        "padding to the longest row",
        """
        def cut(row, label):
            return row[: 2 + label], label
        def widen(rows, labels):
            return tf.image.resize(rows[:, :, None, None], (6, 1))[:, :, 0, 0], labels
        data = rows().map(decode).map(cut).padded_batch(20).map(widen)
        """,
        TURNS,
        wide,
    ),
    case(
        "ragged rows",
        """
        def cut(row, label):
            return row[: 2 + label], label
        def pad(rows, labels):
            return rows.to_tensor(shape=[None, 6]), labels
        data = rows().map(decode).map(cut).ragged_batch(20).map(pad)
        """,
        TURNS,
        wide,
    ),
    case(
        "a table, a branch and a traced function",
        """
        table = layers.IntegerLookup(vocabulary=[2, 1], num_oov_indices=1)
        @tf.function
        def flip(row):
            if tf.random.uniform([], seed=4) > 0.5:
                row = row[::-1]
            return row
        def prepare(row, label):
            return flip(row), table(label)
        data = rows().map(decode).map(prepare).batch(20)
        """,
        HALF,
        wide,
    ),
    case(
        "a random function that is called twice, before a repeat",
        """
        noise = tf.function(lambda: tf.random.normal([6]))
        def jitter(row, label):
            return row + noise() - 2 * noise(), label
        data = rows().take(50).map(decode).map(jitter).map(jitter).repeat(2).batch(20)
        """,
        HALF,
        wide,
    ),
    case(
        "two views of one random map",
        """
        def jitter(row, label):
            return row + tf.random.normal([6]), label
        def join(first, second):
            return decode(first[0] + second[0], first[1])
        view = rows().map(jitter)
        data = tf.data.Dataset.zip((view, view)).map(join).batch(20)
        """,
        ALL,
        wide,
        obstacle="two branches read the random",
    ),
    case(
        "a filter",
        "data = rows().map(decode).filter(lambda row, label: label < 9).batch(20)",
        ALL,
        obstacle="`filter` needs what the maps before it make",
    ),
    case(
        "as many draws as a row needs",
        """
        def jitter(row, label):
            return row + tf.reduce_sum(tf.random.normal([label + 1], seed=1)), label
        data = rows().map(decode).map(jitter).batch(20)
        """,
        ALL,
        wide,
        obstacle="draws random numbers in a branch, or as many as each element needs",
    ),
    case(
        "NumPy's generator in a map",
        """
        def noisy(row):
            return note(row) + np.float32(np.random.rand())
        def jitter(row, label):
            return tf.ensure_shape(tf.numpy_function(noisy, [row], tf.float32), [6]), label
        data = rows().map(jitter).batch(20)
        """,
        ALL,
        wide,
        obstacle="calls Python code that draws from a random generator",
    ),
]


def setting(tmp_path, peeks=False, options=None):
    tally = str(tmp_path / "tally")
    return f"tally, peeks, options = {tally!r}, {peeks}, {options or {}}\n{COUNTING}"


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
        # The model is built from a first batch, and tf.data reads a few ahead of that.
        assert 0 <= extra <= 70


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
        pytest.param(*each.values, id=each.id, marks=[wide] if number else [])
        for number, each in enumerate(CASES)
        if "PyDataset" not in each.id
    ],
)
def test_so_it_does_of_a_plain_cells_dataset(cells, tmp_path, source, rows, obstacle, settings):
    outcome = from_a_plain_cell(cells, setting(tmp_path, **settings) + source, TRAIN)
    assert_split(*outcome, rows, obstacle)


LOADERS = {
    "images": """
        for number, (row, label) in enumerate(zip(x, y)):
            pixels = np.clip(128 + 40 * row, 0, 255).astype("uint8").reshape(2, 3, 1)
            tf.io.write_file(f"{folder}/{label}/{number}.png", tf.io.encode_png(pixels))
        loaded = keras.utils.image_dataset_from_directory(
            folder, color_mode="grayscale", image_size=(2, 3), batch_size=20, seed=1, verbose=False
        )
        rescale = layers.Rescaling(1 / 255)
        data = loaded.map(lambda rows, labels: (tf.reshape(rescale(rows), [-1, 6]), labels))
    """,
    "text": """
        for number, (row, label) in enumerate(zip(x, y)):
            tf.io.write_file(f"{folder}/{label}/{number}.txt", f"{row[0]:.3f}")
        loaded = keras.utils.text_dataset_from_directory(folder, batch_size=20, seed=1)
        data = loaded.map(lambda rows, labels: (tf.strings.to_number(rows)[:, None] * x[0], labels))
    """,
    "audio": """
        for number, (row, label) in enumerate(zip(x, y)):
            sound = tf.audio.encode_wav(np.tanh(row)[:, None], 8000)
            tf.io.write_file(f"{folder}/{label}/{number}.wav", sound)
        loaded = keras.utils.audio_dataset_from_directory(
            folder, batch_size=20, seed=1, output_sequence_length=6, verbose=False
        )
        data = loaded.map(lambda rows, labels: (tf.squeeze(rows, -1), labels))
    """,
    "time series": """
        series = np.r_[x[:, 0], x[:5, 1]]
        data = keras.utils.timeseries_dataset_from_array(
            series, y, 6, batch_size=20, shuffle=True, seed=1
        )
    """,
}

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
