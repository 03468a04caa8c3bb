"""The models and data that every variant trains, written to run under Keras 3 and tf-keras."""

import gzip
import time
from pathlib import Path

import numpy as np

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128
# Steps in one timing: a second or two of each model.
STEPS = {"dense": 200, "conv": 40, "transformer": 30}


def load(part="train"):
    if not FASHION_MNIST.is_dir():
        raise SystemExit("The benchmarks need Debian's package dataset-fashion-mnist.")

    def read(name, header):
        data = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1).astype("float32") / 255
    return images, read("labels-idx1", 8).astype("int32")


def build(keras, name, **options):
    layers = keras.layers
    images = keras.Input((28, 28, 1))
    if name == "dense":
        x = layers.Flatten()(images)
        x = layers.Dense(128, activation="relu")(layers.Dense(256, activation="relu")(x))
    elif name == "conv":
        x = layers.MaxPooling2D()(layers.Conv2D(32, 3, activation="relu")(images))
        x = layers.Flatten()(layers.MaxPooling2D()(layers.Conv2D(64, 3, activation="relu")(x)))
    else:
        # Each row of pixels is a token.
        x = layers.Dense(64)(layers.Reshape((28, 28))(images))
        for _ in range(2):
            attended = layers.MultiHeadAttention(4, 16)(x, x)
            x = layers.LayerNormalization()(layers.Add()([x, attended]))
            widened = layers.Dense(64)(layers.Dense(128, activation="relu")(x))
            x = layers.LayerNormalization()(layers.Add()([x, widened]))
        x = layers.GlobalAveragePooling1D()(x)
    model = keras.Model(images, layers.Dense(10, activation="softmax")(x))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def step_seconds(keras, model, x, y, batch, steps):
    """One epoch's time for each step, after a short fit that traces the graph."""
    marks = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
        on_epoch_end=lambda *_: marks.append(time.perf_counter()),
    )
    for count in (8, steps):
        rows = count * batch
        model.fit(x[:rows], y[:rows], batch_size=batch, verbose=0, callbacks=[timer])
    return (marks[-1] - marks[-2]) / steps
