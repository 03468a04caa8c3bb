"""Every public layer, loss and metric of Keras, split against whole, at each rank that it takes.

Whatever `separability` lets through unchecked must give the same. A class that Keras gains is
swept with the rest, and fails here if no input below suits it.
"""

import contextlib
import inspect
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from nbcluster.trainer.keras import separability

pytestmark = pytest.mark.parity

ROWS, CUT = 5, 2
PARTS = slice(CUT), slice(CUT, None)
# By a parameter's name. One that has a default keeps it.
ARGUMENTS = {
    **dict.fromkeys(("units", "filters", "output_dim", "num_heads", "key_dim", "head_dim"), 2),
    **dict.fromkeys(("kernel_size", "pool_size", "n", "height", "width", "output_size"), 2),
    **dict.fromkeys(("num_query_heads", "num_key_value_heads", "max_number", "k"), 2),
    **dict.fromkeys(("input_dim", "num_bins", "num_classes"), 4),
    **dict.fromkeys(("rate", "stddev", "factor", "height_factor", "width_factor", "scale"), 0.2),
    **dict.fromkeys(("threshold", "recall", "precision", "specificity", "sensitivity"), 0.5),
    "activation": "softmax",
    "target_shape": (-1,),
    "dims": (2, 1),
    "target_class_ids": [0, 1],
    "value_range": (0, 1),
    "axes": -1,
    "function": keras.ops.tanh,
    "fn": keras.losses.huber,
}
SPECIAL = {
    "Bidirectional": lambda: layers.Bidirectional(layers.SimpleRNN(2)),
    "CategoryEncoding": lambda: layers.CategoryEncoding(4),
    "Discretization": lambda: layers.Discretization([0.3, 0.6]),
    "EinsumDense": lambda: layers.EinsumDense("ab,bc->ac", 2),
    "GroupNormalization": lambda: layers.GroupNormalization(2),
    "IntegerLookup": lambda: layers.IntegerLookup(vocabulary=[1, 2]),
    "MelSpectrogram": lambda: layers.MelSpectrogram(4, 2, num_mel_bins=2),
    "Pipeline": lambda: layers.Pipeline([layers.ReLU()]),
    "RandomPosterization": lambda: layers.RandomPosterization(4, (0, 1)),
    "RNN": lambda: layers.RNN(layers.SimpleRNNCell(2)),
    "SpectralNormalization": lambda: layers.SpectralNormalization(layers.Dense(2)),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram(frame_length=3, frame_step=1, fft_length=4),
    "StringLookup": lambda: layers.StringLookup(vocabulary=["a", "b"]),
    # Padding to the longest row is put right in a trainer, and has tests of its own there.
    "TextVectorization": lambda: layers.TextVectorization(
        vocabulary=["a", "b"], output_sequence_length=3
    ),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
}
# Bases, parts of an RNN, and wrappers of another framework's or a file's code.
NOT_CALLED = {
    *("Layer", "Wrapper", "InputLayer", "Loss", "Metric", "TFSMLayer"),
    *("GRUCell", "LSTMCell", "SimpleRNNCell", "StackedRNNCells"),
    *("FlaxLayer", "JaxLayer", "TorchModuleWrapper"),
}


def classes(module, base):
    found = (value for value in vars(module).values() if inspect.isclass(value))
    public = {cls.__name__: cls for cls in found if issubclass(cls, base)}
    return [pytest.param(cls, id=name) for name, cls in public.items() if name not in NOT_CALLED]


def make(cls, **more):
    if cls.__name__ in SPECIAL:
        return SPECIAL[cls.__name__]()
    parameters = inspect.signature(cls).parameters.values()
    needed = (p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)
    return cls(**{p.name: ARGUMENTS[p.name] for p in needed}, **more)


def values(kind, rank, seed):
    rng = np.random.default_rng(seed)
    shape = [
        (ROWS,),
        (ROWS, 4),
        (ROWS, 4, 4),
        (ROWS, 4, 4, 3),
        (ROWS, 4, 4, 4, 3),
        (ROWS, 2, 2, 2, 2, 1),
    ][rank - 1]
    if kind == "string":
        return tf.constant(rng.choice(["a", "b", "a b c"], shape))
    return tf.constant(rng.integers(0, 4, shape) if kind == "int32" else rng.random(shape), kind)


def calls(name):
    """The ways in which a layer may take its input."""
    pairs = [lambda layer, x, **more: layer([x, x * x], **more)]
    if "Attention" in name:
        return [*pairs, lambda layer, x, **more: layer(x, x * x, **more)]
    return [lambda layer, x, **more: layer(x, **more), *pairs]


def kind_for(name):
    if name in ("TextVectorization", "StringLookup"):
        return "string"
    takes_numbers = ("Embedding", "Lookup", "Hash", "CategoryEncoding")
    return "int32" if any(word in name for word in takes_numbers) else "float32"


def outputs(layer, call, x, state):
    for variable, value in zip(layer.variables, state, strict=True):
        variable.assign(value)
    tf.random.set_seed(0)
    return [np.asarray(leaf) for leaf in keras.tree.flatten(call(layer, x, training=True))]


def is_separable(layer, call, x, other):
    """With the same noise, rows do not depend on the others. With none, nor on their number."""
    call(layer, x)
    state = [variable.numpy() for variable in layer.variables]
    mixed = tf.concat([x[:CUT], other[CUT:]], 0)
    pairs = zip(outputs(layer, call, x, state), outputs(layer, call, mixed, state), strict=True)
    if not all(np.allclose(a[:CUT], b[:CUT], atol=1e-5) for a, b in pairs):
        return False
    whole, *parts = (
        keras.tree.flatten(call(layer, x[rows], training=False)) for rows in (slice(None), *PARTS)
    )
    joined = (np.concatenate(each) for each in zip(*parts, strict=True))
    return all(
        a.shape == b.shape and np.allclose(a, b, atol=1e-5)
        for a, b in zip(whole, joined, strict=True)
    )


@pytest.fixture(autouse=True)
def quiet_and_seeded():
    keras.utils.set_random_seed(0)
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("cls", classes(layers, keras.Layer))
def test_a_layer_that_is_let_through_treats_each_sample_by_itself(cls):
    name, accepted = cls.__name__, []
    for rank in range(1, 7 if "3D" in name else 6):
        x, other = (values(kind_for(name), rank, seed) for seed in (0, 1))
        for call in calls(name):
            layer, symbol = make(cls), keras.Input(x.shape[1:], dtype=x.dtype.name)
            try:
                call(layer, symbol)
                call(layer, x)
            except Exception:
                continue
            accepted.append(rank)
            # Its statistics are a documented difference, with a notice and a flag.
            if separability.is_plain_layer(layer) and name != "BatchNormalization":
                assert is_separable(layer, call, x, other), f"at rank {rank}"
            break
    assert accepted


def arguments_for(function):
    """Targets, predictions and weights at each rank, with the targets as labels or not."""
    for rank in range(1, 5):
        guess, weights = values("float32", rank, 0), values("float32", 1, 2)
        shaped = tf.reshape(weights, [ROWS] + [1] * max(rank - 2, 0))
        labels = tf.argmax(values("float32", rank, 1), -1) if rank > 1 else None
        for truth in (tf.round(values("float32", rank, 1)), labels):
            for weight in (None, shaped):
                with contextlib.suppress(Exception):
                    function(truth, guess, weight)
                    yield truth, guess, weight


def cut(arguments, rows):
    return [None if argument is None else argument[rows] for argument in arguments]


@pytest.mark.parametrize("cls", classes(keras.losses, keras.Loss))
def test_a_loss_that_is_let_through_is_the_mean_of_its_parts(cls):
    loss = make(cls)
    cases = list(arguments_for(loss))
    if cls is keras.losses.CTC:
        cases = [(tf.constant([[1, 2]] * ROWS), values("float32", 3, 0), None)]
    assert cases
    for case in cases:
        if separability.is_plain_loss(loss) and not separability.runs_along_the_batch(
            loss, case[:2]
        ):
            first, rest = (float(loss(*cut(case, rows))) for rows in PARTS)
            wanted = pytest.approx(float(loss(*case)), rel=1e-4, abs=1e-6)
            assert (CUT * first + (ROWS - CUT) * rest) / ROWS == wanted, case


@pytest.mark.parametrize("cls", classes(keras.metrics, keras.Metric))
def test_a_metric_that_is_let_through_has_the_sum_of_its_parts_states(cls):
    def state(truth, guess, weight):
        metric = make(cls)
        given = [guess] if cls in (keras.metrics.Mean, keras.metrics.Sum) else [truth, guess]
        metric.update_state(*given, sample_weight=weight)
        return np.concatenate([np.ravel(variable) for variable in metric.variables])

    cases = list(arguments_for(state))
    assert cases
    for case in cases:
        if separability.metric_adds_up(make(cls), case[:2]):
            parts = sum(state(*cut(case, rows)) for rows in PARTS)
            np.testing.assert_allclose(parts, state(*case), rtol=1e-4, atol=1e-5, err_msg=str(case))


def test_ordinary_models_need_no_check_and_the_batchs_axis_does():
    def is_plain(shape, *stack):
        return separability.is_plain_layer(keras.Sequential([keras.Input(shape), *stack]))

    image = layers.Conv2D(2, 2), layers.BatchNormalization(), layers.Flatten(), layers.Dropout(0.1)
    assert is_plain((4, 4, 3), *image, layers.Dense(2, "softmax"))
    assert is_plain((4,), layers.Embedding(4, 2), layers.Bidirectional(layers.LSTM(2)))
    assert not is_plain((4,), layers.Softmax(axis=-2))
    assert not is_plain((4,), layers.EinsumDense("ab,bc->ac", 2))
