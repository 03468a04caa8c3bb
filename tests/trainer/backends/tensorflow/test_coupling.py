"""Rows of a batch that depend on one another, in ways that the first batch does not show."""

import re

import pytest

from tests.support import notices
from tests.support.parity import assert_close, assert_parity, on_cluster
from tests.trainer.backends.tensorflow.test_split_check import custom_step

TEXTS = """
    texts = np.array(["a b c d e", "b c", "a", "d"], dtype=object)
    labels = np.array([0, 1, 0, 1], "float32")
    table = keras.initializers.Constant(np.arange(7)[:, None].repeat(4, 1) / 10)
    def reader(*stack):
        words = layers.TextVectorization(vocabulary=list("abcde"))
        model = keras.Sequential([keras.Input((), dtype="string"), words, *stack])
        model.compile(keras.optimizers.SGD(0.05), "mse")
        return model
"""
LATE_PADDING = """
    target[45:50], target[60:63] = -1, -1
"""
KEEP = "ops.sum(ops.where(y != -1, error**2, 0)) / ops.sum(ops.where(y != -1, 1.0, 0))"
NORMALIZED = """
    stack = [layers.Dense(4), layers.BatchNormalization(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((6,)), *stack])
    model.compile(keras.optimizers.SGD(0.3), SPARSE)
    out = fit(model, x[:100] + 30, y[:100], batch_size=19)
"""
EXACT = {
    "padding to the longest text": TEXTS
    + """
    pooled = layers.Embedding(7, 4, table), layers.GlobalAveragePooling1D()
    model = reader(*pooled, layers.Dense(1, kernel_initializer="ones"))
    out = model.evaluate(texts, labels, verbose=0)
    assert abs(out - 0.7848) < 1e-4
    """,
    "a loss over the rows that a later batch pads": LATE_PADDING
    + """
    def loss(y, guess):
        keep = ops.cast(y != -1, "float32")
        return ops.sum(keep * (y - guess) ** 2) / ops.sum(keep)
    model = network(2, None)
    model.compile(keras.optimizers.SGD(0.1), loss)
    out = fit(model, x[:100], target[:100], epochs=1)
    """,
    "one value for each sample": """
    model = keras.Sequential([keras.Input((1,)), layers.Reshape(())])
    model.compile(loss="mse", metrics=["mae"])
    rows, weights = np.arange(1.0, 6)[:, None], np.array([1.0, 1, 0, 0, 3])
    out = [model.evaluate(rows[:n], np.zeros(n), sample_weight=weights[:n]) for n in (4, 5)]
    assert out[0][0] == 3.75
    """,
}
ALSO_EXACT = {
    "masked padding under an LSTM": TEXTS
    + """
    model = reader(layers.Embedding(7, 4, mask_zero=True), layers.LSTM(2), layers.Dense(1))
    out = fit(model, texts, labels)["history"], [w.numpy() for w in model.trainable_weights]
    """,
    "padding in a layer of one's own": TEXTS
    + """
    class Lengths(layers.Layer):
        def call(self, texts):
            lengths = tf.strings.length(tf.strings.split(texts)).to_tensor(-1)
            return tf.reduce_mean(tf.cast(lengths, "float32"), 1, keepdims=True)
    model = keras.Sequential([keras.Input((), dtype="string"), Lengths(), layers.Dense(1)])
    model.compile("sgd", "mse")
    out = fit(model, texts, labels)
    """,
    "a mean over the rows that pass a test": LATE_PADDING
    + """
    model = network(2, None)
    model.compile("sgd", lambda y, guess: tf.reduce_mean(tf.boolean_mask(y - guess, y != -1) ** 2))
    out = fit(model, x[:100], target[:100], epochs=1)
    """,
    "synchronized statistics under a mask": """
    stack = [layers.Embedding(9, 4, mask_zero=True), layers.BatchNormalization(synchronized=True)]
    model = keras.Sequential([keras.Input((5,)), *stack, layers.Dense(9, "softmax")])
    model.compile(keras.optimizers.SGD(0.3), SPARSE)
    out = fit(model, tokens[:100], tokens[:100, ::-1].copy())
    """,
}


@pytest.mark.parametrize(
    "case", [*EXACT, *(pytest.param(case, marks=pytest.mark.wide) for case in ALSO_EXACT)]
)
def test_it_is_exact_and_still_split(cells, case):
    assert_parity(cells, (EXACT | ALSO_EXACT)[case])


def test_a_step_that_divides_by_a_total_is_computed_whole_and_its_line_named(cells):
    body = LATE_PADDING.replace("    ", 8 * " ") + custom_step(KEEP)
    run = assert_parity(cells, body, notice="it divides by a total over the batch at line")
    assert f"`loss = {KEEP}`" in notices(run)


def test_a_fixed_batch_size_is_named_with_its_line_and_the_fix(cells):
    body = """
        class Offset(layers.Layer):
            def call(self, x):
                return x + ops.ones((20, 6))
        model = keras.Sequential([keras.Input((6,)), Offset(), layers.Dense(2)])
        model.compile("sgd", "mse")
        out = fit(model, x[:100], target[:100], epochs=1)
    """
    said = notices(assert_parity(cells, body, notice="`return x + ops.ones((20, 6))`"))
    assert "keras.ops.shape(x)[0]" in said
    assert "AddV2" not in said


def test_a_difference_that_is_found_late_is_corrected_from_there(cells):
    """The gradient is the same on parts of a batch until the batch's mean passes 5."""
    body = """
        class Tame(layers.Layer):
            def call(self, x):
                return x - ops.relu(ops.mean(x) - 5)
        x[40:] += np.arange(61, dtype="float32")[:, None] % 20 * 2
        model = keras.Sequential([keras.Input((6,)), Tame(), layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.fit(x[:100], target[:100], batch_size=20, shuffle=False, verbose=0)
        model.optimizer.learning_rate = 1e-3
        out = fit(model, x[:100], target[:100], epochs=1)
    """
    always = "import nbcluster.trainer.keras.rechecks as r; r.SHARE = {}; del r"
    cells.remote(always.format(1e9))
    try:
        run = assert_parity(cells, body, notice="A check of its batch 3 found")
    finally:
        cells.remote(always.format(0.01))
    assert "its batches from number 3 may have given another result" in notices(run)
    assert "`return x - ops.relu(ops.mean(x) - 5)`" in notices(run)


def test_later_checks_change_nothing_and_raise_no_false_alarm(cells):
    body = """
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(2)]
        model = keras.Sequential([keras.Input((6,)), *stack])
        model.compile("adam", "mse", metrics=["mae"])
        noise = layers.GaussianNoise(0.1)
        rows = tf.data.Dataset.from_tensor_slices((x[:80], target[:80])).batch(20)
        out = fit(model, rows.map(lambda x, y: (noise(x, training=True), y)).prefetch(2))
        out["next"] = float(tf.random.uniform([]))
    """
    always = "import nbcluster.trainer.keras.rechecks as r; r.SHARE = {}; del r"
    runs = []
    for share in (1e9, 0.01):
        cells.remote(always.format(share))
        runs.append(cells.finish(on_cluster(cells, body, seed=1)))
    assert_close(*(run.result()["out"] for run in runs), tolerance=0)
    assert notices(runs[0]) == notices(runs[1])


def test_batch_normalization_has_one_notice_and_a_flag_that_makes_it_exact(cells):
    run = on_cluster(cells, NORMALIZED)
    run.result()
    assert (
        len(re.findall("^BatchNormalization uses.*--sync-batchnorm", notices(run), re.MULTILINE))
        == 1
    )
    assert_parity(cells, NORMALIZED, sync_batchnorm=True, workers=3)


def test_fit_takes_datasets_from_a_function(cells):
    body = """
        def own_part(context):
            rows = tf.data.Dataset.from_tensor_slices((x, y))
            rows = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
            return rows.shuffle(50).repeat().batch(context.get_per_replica_batch_size(20))
        data = tf.distribute.get_strategy().distribute_datasets_from_function(own_part)
        out = fit(classifier(), data, steps_per_epoch=5)
    """
    assert_parity(cells, body)


RESETTING = """
    class Resetting(keras.Sequential):
        def test_step(self, data):
            rows, _ = data
            first = self.seen.result()
            self.seen.update_state(rows[:, 0])
            before = self.seen.result()
            {}
            self.seen.update_state(rows[:, 1])
            return {{"first": first, "before": before, "after": self.seen.result()}}
    model = Resetting([keras.Input((6,)), layers.Identity()])
    model.seen = keras.metrics.Sum(name="seen")
    model.compile(loss="mse")
    out = model.evaluate(x[:100], y[:100], batch_size=20, verbose=0, return_dict=True)
"""


@pytest.mark.wide
def test_a_metric_that_the_step_resets_or_updates_after_reading_it(cells):
    assert_parity(cells, RESETTING.format("self.seen.reset_state()"))
    assert_parity(cells, RESETTING.format(""))
    in_a_branch = "tf.cond(tf.size(rows) > 0, self.seen.reset_state, lambda: None)"
    run = cells.finish(on_cluster(cells, RESETTING.format(in_a_branch)))
    assert "resets a metric inside a branch" in notices(run)


def test_padding_inside_a_branch_is_reported(cells):
    body = """
    class Lengths(layers.Layer):
        def call(self, texts):
            lengths = tf.strings.length(tf.strings.split(texts))
            mean = lambda: tf.reduce_mean(tf.cast(lengths.to_tensor(), "float32"), 1, keepdims=True)
            return tf.cond(tf.reduce_all(texts != ""), mean, lambda: 2 * mean())
    model = keras.Sequential([keras.Input((), dtype="string"), Lengths()])
    model.compile(loss="mse")
    out = model.evaluate(texts, labels, verbose=0)
    """
    run = cells.finish(on_cluster(cells, TEXTS + body))
    assert "pads to the longest row inside a branch" in notices(run)


@pytest.mark.wide
def test_what_works_on_each_sample_in_a_loop_or_under_a_mask_stays_split(cells):
    body = """
        class Own(layers.Layer):
            def call(self, x):
                scaled = tf.map_fn(lambda row: row / tf.reduce_max(tf.abs(row)), x)
                places = tf.where(scaled > 0)
                shape = tf.shape(x, tf.int64)
                dense = tf.scatter_nd(places, tf.gather_nd(scaled, places), shape)
                self.add_loss(0.1 * ops.mean(dense))
                return tf.ensure_shape(dense, x.shape)
        model = keras.Sequential([keras.Input((6,)), layers.Dense(17), Own(), layers.Dense(2)])
        model.compile("sgd", "mse")
        out = fit(model, x[:100], target[:100], epochs=1)
    """
    assert_parity(cells, body)
