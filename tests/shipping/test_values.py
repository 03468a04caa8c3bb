"""What goes out to the workers with a cell, and what comes back."""

import gc
import threading
import weakref

import dask.config
import numpy as np
import pytest

from nbcluster import ClusterError, RemoteError
from tests.support import every_backend, notices

MODEL = """
import keras, numpy as np, tensorflow as tf
x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
y = x.sum(1, keepdims=True)
FIT = dict(batch_size=8, shuffle=False, verbose=0)
"""


def test_functions_and_classes_share_the_cells_globals(cells):
    cells.local("""
        import os.path, sklearn.metrics
        rate, calls = 1, 0
        class Base:
            made = 0
            def scale(self):
                return 10 * rate
        class Child(Base):
            def scale(self):
                global calls
                calls += 1
                Base.made += 1
                return super().scale() + sklearn.metrics.accuracy_score([1], [1])
        def run():
            return Child().scale()
    """)
    cells.remote("rate = 2; value = run(); child = Child()\ndef later(): return rate")
    assert (cells["value"], cells["calls"], cells["Base"].made) == (21, 1, 1)
    assert type(cells["child"]) is cells["Child"]
    cells["rate"] = 5
    assert cells["later"]() == 5


def test_a_tf_function_keeps_its_source_for_autograph(cells):
    cells.local("""
        import tensorflow as tf
        total = tf.Variable(0)
        @tf.function
        def add_if_positive(value):
            if value > 0:
                total.assign_add(value)
    """)
    total = cells["total"]
    cells.remote("""
        add_if_positive(tf.constant(3)), add_if_positive(tf.constant(-1))
        @tf.function
        def sign(value):
            return 1 if value > 0 else -1
    """)
    assert cells["total"] is total
    cells.local("result = int(sign(total))")
    assert (int(total), cells["result"]) == (3, 1)


def test_only_what_the_cell_reads_leaves(cells):
    cells.update(unused=threading.Lock(), model=threading.Lock(), helper_input=2)
    cells.local("def train(): return model * helper_input")
    cells.remote("model = 4\nresult = train()\nhas_unused = 'unused' in globals()")
    assert (cells["result"], cells["has_unused"]) == (8, False)


def test_changes_in_place_reach_every_reference(cells):
    cells.local("""
        import numpy as np, pandas as pd
        from sklearn.preprocessing import StandardScaler
        results, scaler, frame = [], StandardScaler(), pd.DataFrame({"a": [1.0, 3.0]})
        array, rng, doomed = np.zeros(100_000), np.random.default_rng(0), 1
        others = {
            "results": results,
            "scaler": scaler,
            "frame": frame,
            "view": array[:2],
            "rng": rng,
        }
    """)
    source = """
        results.append(rng.random())
        frame["b"] = scaler.fit_transform(frame[["a"]])
        array += 1
        del doomed
    """
    cells.remote(source)
    others = cells["others"]
    assert [*others["results"], others["rng"].random()] == list(np.random.default_rng(0).random(2))
    assert others["scaler"].mean_ == [2]
    assert others["frame"]["b"].tolist() == [-1, 1]
    assert others["view"].tolist() == [1, 1]
    assert "doomed" not in cells


def test_a_cached_input_is_never_changed_and_a_new_value_is_noticed(cluster):
    names = {"array": np.zeros(100_000)}
    for expected in (1, 1):
        assert cluster.submit("array += 1", names, workers=2).result()["array"][0] == expected
    assert names["array"][0] == 0
    names["array"][0] = 7
    assert cluster.submit("first = array[0]", names, workers=2).result() == {"first": 7}


def test_equal_arrays_stay_separate(cells):
    cells.local("import numpy as np; a, b = np.zeros(100_000), np.zeros(100_000)")
    cells.remote("a[0] = 1; untouched = b[0]; c, d = np.ones(100_000), np.ones(100_000)")
    cells["c"][0] = 5
    assert (cells["untouched"], cells["d"][0]) == (0, 1)


def test_a_change_that_cannot_be_made_in_place_is_named(cells):
    cells.local("import itertools; counter = iter(range(5))")
    run = cells.remote("first = next(counter)")
    assert "changed `counter` in place" in notices(run)
    assert next(cells["counter"]) == 1


@every_backend
def test_submit_leaves_the_callers_model_alone(cells, cluster):
    cells.local(MODEL + "model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])")
    cells.local("model.compile('sgd', 'mse'); before = model.get_weights()[0]")
    names = dict(cells)
    result = cluster.submit("model.fit(x, y, **FIT)", cells, workers=2).result()
    assert cells.keys() == names.keys()
    assert (cells["model"].get_weights()[0] == cells["before"]).all()
    assert (result["model"].get_weights()[0] != cells["before"]).all()


@every_backend
def test_training_goes_on_between_notebook_and_cluster(cells):
    cells.local(
        MODEL
        + """
class Scale(keras.layers.Layer):
    def __init__(self, options):
        super().__init__()
        self.options = options
    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones")
    def call(self, x):
        return x * self.gain * self.options["by"]

def make():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    code = Scale({"by": 2.0})(keras.layers.Dense(3)(inputs))
    model = keras.Model(
        inputs, keras.layers.Dense(1)(keras.layers.Lambda(lambda t: keras.ops.tanh(t))(code))
    )
    optimizer = keras.optimizers.AdamW(0.05, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=model.layers[1].weights)
    model.compile(optimizer, "mse", metrics=["mae"])
    return model, keras.Model(inputs, code)

(model, encoder), (twin, twin_encoder) = make(), make()
twin.fit(x, y, epochs=4, **FIT)
"""
    )
    model = cells["model"]
    cells.remote("history = model.fit(x, y, **FIT)")
    assert cells["model"] is model is cells["history"].model
    for run in (cells.local, cells.remote, cells.local):
        run("model.fit(x, y, **FIT)")
    cells.local("codes = [m.predict_on_batch(x) for m in (encoder, twin_encoder)]; model.summary()")
    np.testing.assert_allclose(*cells["codes"], atol=1e-4)
    assert int(model.optimizer.iterations.numpy()) == 16


def test_a_model_made_on_the_workers_saves_and_exports(cells):
    cells.local(MODEL)
    cells.remote("""
        @keras.saving.register_keras_serializable("tests")
        class Double(keras.layers.Layer):
            def call(self, x):
                return 2 * x
        inputs = keras.Input((4,))
        hidden = keras.layers.Dropout(0.1)(keras.layers.BatchNormalization()(Double()(inputs)))
        model = keras.Model(inputs, keras.layers.Dense(1)(hidden + inputs))
        model.compile("adam", "mse")
        model.fit(x, y, **FIT)
        remote = model.predict(x, verbose=0)
    """)
    cells.local("""
        model.save("model.keras")
        model.export("exported", verbose=False)
        prefix = tf.train.Checkpoint(model=model).save("checkpoints/model")
        loaded = keras.saving.load_model("model.keras").predict(x, verbose=0)
        exported = tf.saved_model.load("exported")
        served = exported.serve(x)
    """)
    cells.remote("reloaded = keras.saving.load_model('model.keras').predict(x, verbose=0)")
    cells.remote("""
        model.set_weights([0 * weight for weight in model.get_weights()])
        checkpoint = tf.train.Checkpoint(model=model)
        checkpoint.save("zeros")
        checkpoint.restore(prefix)
        restored = model.predict(x, verbose=0)
        del checkpoint
    """)
    for name in ("loaded", "served", "reloaded", "restored"):
        np.testing.assert_allclose(cells[name], cells["remote"], atol=1e-5)


def test_a_deep_model_travels(cells):
    cells.local(
        MODEL
        + """
inputs = hidden = keras.Input((4,))
for _ in range(400):
    hidden = keras.layers.Activation("linear")(hidden)
deep = keras.Model(inputs, hidden)
"""
    )
    cells.remote("count = len(deep.layers)")
    assert cells["count"] == 401


def test_preprocessing_layers_travel_fitted_both_ways(cells):
    cells.local(
        MODEL
        + """
words, scale, lookup = (
    keras.layers.TextVectorization(),
    keras.layers.Normalization(),
    keras.layers.StringLookup(),
)
words.adapt(["a b b", "é"])
scale.adapt(x)
"""
    )
    cells.remote("out = words(['b é z']), scale(x); lookup.adapt(['p', 'q', 'q'])")
    assert cells["out"][0].numpy().tolist() == cells["words"](["b é z"]).numpy().tolist()
    np.testing.assert_allclose(cells["out"][1], cells["scale"](cells["x"]), atol=1e-6)
    assert cells["lookup"](["q", "p"]).numpy().tolist() == [1, 2]


@every_backend
def test_the_dtype_policy_travels_both_ways(cells):
    cells.local("from tensorflow import keras; keras.config.set_dtype_policy('mixed_bfloat16')")
    cells.remote(
        "seen = keras.layers.Dense(1).compute_dtype; keras.config.set_dtype_policy('float32')"
    )
    assert (cells["seen"], cells["keras"].config.dtype_policy().name) == ("bfloat16", "float32")


def test_datasets_from_a_plain_cell(cells):
    cells.local("""
        import keras, numpy as np, tensorflow as tf
        offset = 10
        def numbers():
            yield from (n + offset for n in range(3))
        words = keras.layers.TextVectorization(vocabulary=["a", "b"])
        flip = keras.layers.RandomFlip()
        scaled = lambda n: tf.py_function(lambda n: n * offset, [n], tf.int64)
        Dataset = tf.data.Dataset
        datasets = [
            Dataset.from_generator(numbers, output_signature=tf.TensorSpec((), tf.int32)),
            Dataset.range(3).map(scaled),
            Dataset.from_tensor_slices(["b", "a"]).map(words).cache().unbatch(),
            Dataset.from_tensors(np.ones((1, 1, 1, 1))).map(flip).map(tf.reduce_sum),
        ]
        shuffled = tf.data.Dataset.range(50).shuffle(50)
        shuffled.class_names = ["kept"]
    """)
    run = cells.remote("""
        seen = [[int(value) for value in dataset] for dataset in datasets]
        print([int(value) for value in shuffled], shuffled.class_names, len(shuffled))
        made = tf.data.Dataset.range(3).map(lambda n: 2 * n + tf.random.uniform([], 0, 1, tf.int64))
    """)
    assert cells["seen"] == [[10, 11, 12], [0, 10, 20], [3, 2], [1]]
    assert run.logs(0) == run.logs(1)
    assert run.logs().endswith("['kept'] 50\n")
    assert [int(value) for value in cells["made"]] == [0, 2, 4]


def test_a_split_that_would_differ_on_the_workers_is_refused(cells):
    cells.local("""
        import tensorflow as tf
        tf.random.set_seed(None)
        train = tf.data.Dataset.range(9).shuffle(9, reshuffle_each_iteration=False).take(5)
    """)
    with pytest.raises(ClusterError, match="give that shuffle a seed"):
        cells.start("list(train)")


def test_what_cannot_be_sent_is_named_with_its_route(cells):
    cells.local("""
        import threading
        class Store:
            def __init__(self):
                self.guards = {"write": threading.Lock()}
        store = Store()
        def save(): return store
        def train(): return save()
    """)
    with pytest.raises(ClusterError) as refusal:
        cells.start("train()")
    message = str(refusal.value)
    assert "`store.guards['write']` is a lock" in message
    assert "`train` -> `save`" in message
    assert "Create it inside the cell" in message


def test_an_input_over_the_limit_is_refused_by_name(cells):
    cells["big"] = np.zeros(2_000_000, "uint8")
    with (
        dask.config.set({"nbcluster.ship.limit": "1 MB"}),
        pytest.raises(ClusterError, match="`big`"),
    ):
        cells.start("big.sum()")


def test_a_hidden_read_suggests_the_flag(cells):
    cells["hidden"] = 3
    with pytest.raises(RemoteError, match="add `-i hidden`"):
        cells.remote("value = eval('hidden')")
    cells.remote("value = eval('hidden')", input="hidden")
    assert cells["value"] == 3


def test_a_missing_package_names_the_worker(cells):
    with pytest.raises(RemoteError, match=r"worker on \S+ cannot import it.*provides not_there"):
        cells.remote("import not_there.inner")


def test_a_failure_changes_nothing(cells):
    cells.update(results=[], name=1)
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        cells.remote("results.append(1); name = 2; 1 / 0")
    assert (cells["results"], cells["name"]) == ([], 1)


def test_large_and_unpicklable_values_stay_on_the_workers(cells, cluster):
    with dask.config.set({"nbcluster.ship.return-limit": "100 kB"}):
        run = cells.remote(
            """
            import keras, numpy as np
            large, wanted, rebound = np.ones(50_000), np.ones(50_000), np.ones(50_000)
            numbers = (n for n in range(5))
            model = keras.Sequential([keras.Input((300,)), keras.layers.Dense(300)])
            """,
            output="wanted",
        )
        assert "`large` (ndarray of" in notices(run)
        assert "`numbers` (generator" in notices(run)
        assert (cells["wanted"].sum(), cells["model"].count_params()) == (50_000, 90_300)
        with pytest.raises(ClusterError, match="%cluster pull large"):
            cells["large"].sum()

        cells["rebound"] = 7
        cells.remote("large[0] = 3; seen = [large.sum(), next(numbers), rebound]")
        assert cells["seen"] == [50_002, 0, 7]
        assert cluster.pull("large")[:2].tolist() == [3, 1]
    with pytest.raises(RemoteError, match=r"Run the cell that made it again: run .*import keras"):
        cells.remote("large.sum()", workers=3)


def test_a_kept_value_cannot_quietly_train_a_stale_model(cells):
    run = cells.remote("""
        import keras
        model = keras.Sequential()
        agent = {"model": model, "samples": (n for n in range(3))}
    """)
    assert "keeps its own copy of model" in notices(run)
    with pytest.raises(ClusterError, match="own copy of `model`"):
        cells.start("agent, model")


def test_old_runs_do_not_hold_replaced_values(cells):
    cells.remote("import numpy as np; array = np.ones(100_000)")
    first = weakref.ref(cells.pop("array"))
    cells.remote("")
    gc.collect()
    assert first() is None


def test_a_bytearray_is_changed_in_place(cells):
    cells["data"] = data = bytearray(b"abc")
    cells.remote("data[0] = ord('x'); data += b'd'")
    assert data == b"xbcd"
