"""Inputs of each kind, and how many of their rows a rank must decode."""

from textwrap import dedent

import pytest

from tests.support import BACKEND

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

# The rows that rank 0 decodes in three epochs of five batches. Its turns are batches 0, 1 and 3.
HALF, TURNS, ALL = 150, 180, 300
# Keras reads two batches of a PyDataset to learn their shapes, or one to build the model.
PROBE = 40 if BACKEND == "tensorflow" else 20
wide = pytest.mark.wide
# Otherwise stock Keras builds the model from a first batch, and reads ahead of it by chance.
BUILT = {"is_built": BACKEND != "tensorflow"}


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
    case(
        "a PyDataset with threads",
        "data = Rows(workers=2)",
        TURNS + PROBE * (not BUILT["is_built"]),
        wide,
        **BUILT,
    ),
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
        **BUILT,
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
        **BUILT,
    ),
]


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
