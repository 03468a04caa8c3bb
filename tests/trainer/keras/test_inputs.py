import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import Cells, every_backend, notices, only_on, other_backends
from tests.support.parity import assert_close, assert_parity, on_cluster

pytestmark = every_backend

ARRAYS = """
model = classifier()
out = fit(model, x, y, validation_split=0.2)
out["evaluate"] = model.evaluate(x, y, batch_size=25, verbose=0)
out["predict"] = model.predict(x, batch_size=20, verbose=0)
"""

CASES = {
    "sample and class weights": """
        model = network()
        model.compile(keras.optimizers.SGD(0.3), SPARSE, weighted_metrics=["accuracy"])
        out = [
            fit(model, x, y, sample_weight=rng.random(101)),
            fit(model, x, y, class_weight={0: 1.0, 1: 3.0, 2: 0.2}),
            fit(model, pairs(), class_weight={0: 1.0, 1: 3.0, 2: 0.2}),
        ]
    """,
    "DataFrames, float64 and tensors": """
        import pandas as pd
        model = classifier()
        out = [
            fit(model, pd.DataFrame(x.astype("float64")), pd.Series(y), validation_split=0.1),
            fit(classifier(), tf.constant(x), tf.constant(y)),
        ]
    """,
    "tf.data of known and unknown length": """
        model = classifier()
        unknown = pairs(17).filter(lambda x, y: True)
        out = [fit(model, pairs(), validation_data=unknown), fit(model, unknown)]
        out += [model.evaluate(unknown, verbose=0), model.predict(unknown, verbose=0)]
    """,
    "steps_per_epoch": """
        model = classifier()
        out = [
            fit(model, pairs().repeat(), steps_per_epoch=4, epochs=3),
            fit(model, x, y, steps_per_epoch=2, validation_data=pairs(), validation_steps=2),
        ]
    """,
    "one TFRecord file": """
        import tempfile
        with tempfile.TemporaryDirectory() as folder:
            with tf.io.TFRecordWriter(f"{folder}/rows") as file:
                for row in np.c_[x, y].astype("float32"):
                    file.write(row.tobytes())
            def decode(record):
                row = tf.ensure_shape(tf.io.decode_raw(record, tf.float32), [7])
                return row[:6], row[6]
            records = tf.data.TFRecordDataset(f"{folder}/rows")
            out = fit(classifier(), records.map(decode).shuffle(30, seed=4).batch(20).prefetch(1))
    """,
    "PyDataset and generator": """
        class Rows(keras.utils.PyDataset):
            def __len__(self):
                return 6
            def __getitem__(self, i):
                return x[20 * i : 20 * i + 20], y[20 * i : 20 * i + 20]
        model = classifier()
        endless = (Rows()[i % 6] for i in range(10**6))
        out = [fit(model, Rows()), fit(model, endless, steps_per_epoch=5)]
    """,
    "DataLoader": """
        import torch
        from torch.utils.data import DataLoader, TensorDataset
        torch.manual_seed(3)
        rows = TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
        model = classifier()
        out = [fit(model, DataLoader(rows, 20, shuffle=True), validation_data=DataLoader(rows, 30))]
        out += [fit(model, DataLoader(rows, 17, shuffle=True, num_workers=1))]
        out += [model.predict(DataLoader(rows, 20), verbose=0)]
    """,
    "sparse inputs": """
        import scipy.sparse
        sparse = keras.Input((6,), sparse=keras.backend.backend() != "torch")
        model = keras.Sequential([sparse, layers.Dense(3, "softmax")])
        model.compile("sgd", SPARSE)
        out = fit(model, scipy.sparse.csr_matrix(x * (x > 0)), y, batch_size=20)
    """,
    "string inputs": """
        words = np.array([" ".join(f"w{t}" for t in row) for row in tokens], dtype=object)
        vectorize = layers.TextVectorization(output_mode="count")
        vectorize.adapt(words)
        text = keras.Sequential(
            [keras.Input((), dtype="string"), vectorize, layers.Dense(3, "softmax")]
        )
        text.compile("sgd", SPARSE)
        out = fit(text, words, y)["history"]
    """,
    "a seeded random map": """
        noisy = pairs(1).unbatch().map(lambda x, y: (x + tf.random.normal([6]), y))
        out = fit(classifier(), noisy.batch(20))
    """,
    "single batches": """
        model = classifier()
        out = [model.train_on_batch(x[:9], y[:9]), model.test_on_batch(x[:7], y[:7])]
        out += [model.predict_on_batch(x[:5]), float(keras.losses.MeanSquaredError()(x, 2 * x))]
    """,
}


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_arrays_give_the_weights_of_one_process(cells, workers):
    assert_parity(cells, ARRAYS, workers=workers)


@pytest.mark.parametrize(
    "case", only_on(CASES, {"string inputs": "tensorflow", "DataLoader": "jax torch"})
)
@pytest.mark.parity
@pytest.mark.wide_under("jax", "one TFRecord file", "steps_per_epoch", "sparse inputs")
def test_input(cells, case):
    assert_parity(cells, CASES[case])


@pytest.mark.wide
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    rows=st.integers(1, 101),
    batch=st.integers(1, 40),
    workers=st.integers(2, 3),
    data=st.booleans(),
)
def test_any_size_batch_and_rank_count(cluster, tmp_path_factory, rows, batch, workers, data):
    inputs = f"pairs(1).unbatch().take({rows}).batch({batch})"
    body = f"""
        model = classifier()
        out = fit(
            model, {inputs if data else f"x[:{rows}], y[:{rows}], batch_size={batch}"}, epochs=1
        )
    """
    assert_parity(Cells(cluster), body, workers=workers, logdir=tmp_path_factory.mktemp("logs"))


@other_backends
def test_arrays_are_shuffled_as_in_one_process(cells):
    from nbcluster.keras_compat import VERSION

    if VERSION < (3, 16):
        pytest.skip("Keras drew its order from a global generator")
    body = """
        model = classifier()
        out = [fit(model, x, y, shuffle=True, validation_split=0.2) for _ in range(2)]
        out.append(fit(model, x, y, shuffle=True, steps_per_epoch=3, epochs=4))
    """
    assert_parity(cells, body)


@pytest.mark.wide_under("jax")
def test_one_seed_shuffles_alike_on_any_number_of_workers(cells):
    body = """
        model = classifier()
        shuffled = pairs(1).unbatch().shuffle(101).batch(20)
        out = [fit(model, x, y, shuffle=True), fit(model, shuffled)]
    """
    one, two, three = (
        on_cluster(cells, body, workers=n, seed=7).result()["out"] for n in (1, 2, 3)
    )
    assert_close(two, one)
    assert_close(three, one)


def test_each_epoch_sees_each_sample_once_in_a_new_order(cells):
    cells.remote("""
        import keras, numpy as np, tensorflow as tf
        from keras import ops

        class Seen(keras.metrics.Metric):
            def __init__(self):
                super().__init__(name="seen")
                self.rows = self.add_variable((100,), "zeros")
                self.count = self.add_variable((), "zeros", dtype="int32")
            def update_state(self, rows, *_, **__):
                count = ops.shape(rows)[0]
                places = ops.convert_to_tensor(self.count) + ops.arange(count, dtype="int32")
                rows = ops.cast(ops.reshape(rows, [-1]), "float32")
                self.rows.assign(ops.scatter_update(self.rows, places[:, None], rows))
                self.count.assign_add(count)
            def result(self):
                return ops.convert_to_tensor(self.count)

        def epochs(*data, **options):
            model, seen, orders = keras.Sequential([keras.layers.Dense(1)]), Seen(), []
            model.compile(keras.optimizers.SGD(0.0), "mae", metrics=[seen])
            note = lambda *_: orders.append(seen.rows.numpy().astype(int).tolist())
            callback = keras.callbacks.LambdaCallback(on_epoch_end=note)
            model.fit(*data, epochs=2, verbose=0, callbacks=[callback], **options)
            return orders

        rows = np.random.default_rng().permutation(100).astype("float32")[:, None]
        data = tf.data.Dataset.from_tensor_slices((rows, rows)).shuffle(100).batch(30)
        results = [epochs(rows, rows, batch_size=30), epochs(data)]
    """)
    for first, second in cells["results"]:
        assert sorted(first) == sorted(second) == list(range(100))
        assert first != second


def test_ranks_with_different_data_are_told(cells):
    body = """
        import nbcluster
        out = fit(classifier(), pairs(10).take(10).shard(2, nbcluster.rank()), epochs=1)
    """
    run = on_cluster(cells, body)
    run.result()
    assert "The ranks see different batches" in notices(run)
