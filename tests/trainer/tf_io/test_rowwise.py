"""Which maps over a batch may be given only some of its rows."""

import numpy as np
import pytest

X = np.random.default_rng(0).normal(size=(4, 4, 4, 3)).astype("float32")
KEEP = [
    "x * 2 - X[0]",
    "tf.cast(x > 0, tf.float32) / X[:1]",
    "tf.image.resize(x, (2, 2))",
    "x - tf.reduce_mean(x, (1, 2), keepdims=True)",
    "tf.reshape(x, [-1, 48])",
    "tf.concat([x[..., :1], x[:, ::-1]], -1)",
    "tf.one_hot(tf.argmax(x, 1), 4)",
    "tf.gather(X[0, 0, 0], tf.argmax(x, -1))",
    "tf.transpose(tf.stack([x, x], 1), [0, 2, 1, 3, 4])",
]
MIX = [
    "x - X",
    "x - tf.reduce_mean(x)",
    "x - tf.reduce_max(x, -4)",
    "x[..., 0] + x[:, 0, :, 0]",
    "x[::-1]",
    "x[..., ::-1, :, :, :]",
    "x[None]",
    "tf.reshape(x, [-1, 24])",
    "tf.concat([x, x], 0)",
    "tf.stack([x, x])",
    "tf.transpose(x, [1, 0, 2, 3])",
    "tf.roll(x, 1, 0)",
    "x / tf.cast(tf.shape(x)[0], tf.float32)",
    "tf.nn.softmax(x[:, 0, 0, 0])",
    "tf.constant(X)",
]


@pytest.mark.parametrize("code", KEEP + MIX)
def test_only_a_map_that_keeps_rows_apart_passes(code):
    import tensorflow as tf

    from nbcluster.trainer.tf_io.pushdown.rowwise import is_rowwise

    function = eval(f"lambda x: {code}", {"tf": tf, "X": X})
    spec = tf.TensorSpec([None, *X.shape[1:]])
    assert is_rowwise(lambda rows, _: [function(*rows)], [spec], []) == (code in KEEP)
    if code in KEEP:
        parts = [function(tf.constant(part)) for part in (X[:1], X[1:])]
        np.testing.assert_allclose(np.concatenate(parts), function(tf.constant(X)), atol=1e-6)
