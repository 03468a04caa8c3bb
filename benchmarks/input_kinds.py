"""An input-bound fit for each kind of pipeline, written to run under Keras 3 and tf-keras."""

import time
from pathlib import Path

import numpy as np

SIDE, SMALL, BATCH, CLASSES = 768, 32, 64, 4
KINDS = (
    "map, batch",
    "from directory",
    "plain cell",
    "random map",
    "map after batch",
    "mixing map",
    "interleave",
    "cache",
    "PyDataset",
)


def write(folder, images):
    """Photographs' sizes, as JPEG files in a folder for each class and in TFRecord files."""
    import tensorflow as tf

    rng = np.random.default_rng(0)
    coarse = tf.image.resize(rng.integers(0, 230, (8, 24, 24, 3)), (SIDE, SIDE)).numpy()
    pictures = (coarse + rng.integers(0, 25, coarse.shape)).astype("uint8")
    encoded = [tf.io.encode_jpeg(picture, quality=75).numpy() for picture in pictures]
    for label in range(CLASSES):
        (directory := Path(folder, "images", str(label))).mkdir(parents=True)
        with tf.io.TFRecordWriter(f"{folder}/{label}.tfrecord") as records:
            for number in range(images // CLASSES):
                (directory / f"{number}.jpg").write_bytes(encoded[number % len(encoded)])
                records.write(bytes([label]) + encoded[number % len(encoded)])


def dataset(tf, keras, kind, folder, batch=BATCH):
    def decode(data, label):
        return tf.image.resize(tf.io.decode_jpeg(data, 3), (SMALL, SMALL)), label

    def read(path, label):
        return decode(tf.io.read_file(path), label)

    def parse(record):
        label = tf.cast(tf.io.decode_raw(tf.strings.substr(record, 0, 1), tf.uint8)[0], tf.int32)
        return decode(tf.strings.substr(record, 1, -1), label)

    def augment(image, label):
        return tf.image.random_brightness(tf.image.random_flip_left_right(image), 20), label

    def rescale(images, labels):
        return images / 255, labels

    def mix(images, labels):
        return 0.8 * images + 0.2 * tf.roll(images, 1, 0), labels

    def records(path):
        return tf.data.TFRecordDataset(path).map(parse)

    paths = sorted(map(str, Path(folder).glob("images/*/*.jpg")))
    labels = np.array([int(Path(path).parent.name) for path in paths], "int32")
    rows = tf.data.Dataset.from_tensor_slices((paths, labels)).shuffle(256, seed=1).map(read)
    if kind in ("from directory", "plain cell"):
        return keras.utils.image_dataset_from_directory(
            f"{folder}/images", image_size=(SMALL, SMALL), batch_size=batch, seed=1
        )
    if kind == "PyDataset":
        return _py_dataset(keras, paths, labels, batch)
    if kind == "interleave":
        files = tf.data.Dataset.list_files(f"{folder}/*.tfrecord", seed=1)
        rows = files.interleave(records, CLASSES)
    rows = rows.map(augment) if kind == "random map" else rows
    rows = rows.cache().shuffle(256, seed=1) if kind == "cache" else rows
    after = {"map after batch": rescale, "mixing map": mix}.get(kind)
    return (rows.batch(batch).map(after) if after else rows.batch(batch)).prefetch(2)


def _py_dataset(keras, paths, labels, batch):
    from PIL import Image

    class Pictures(keras.utils.Sequence):
        def __len__(self):
            return len(paths) // batch

        def __getitem__(self, index):
            chosen = slice(index * batch, (index + 1) * batch)
            images = [Image.open(p).resize((SMALL, SMALL), Image.NEAREST) for p in paths[chosen]]
            return np.stack(images).astype("float32"), labels[chosen]

    return Pictures()


def build(keras):
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((SMALL, SMALL, 3)), layers.GlobalAveragePooling2D(), layers.Dense(CLASSES)]
    )
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def step_seconds(tf, keras, data, batch=BATCH):
    """In a first epoch, which alone fills a cache, after a fit that traces the step."""
    model, marks = build(keras), []
    blank = np.zeros((batch, SMALL, SMALL, 3), "float32"), np.zeros(batch, "int32")
    model.fit(tf.data.Dataset.from_tensor_slices(blank).repeat(3).batch(batch), verbose=0)
    timer = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: marks.append(time.perf_counter()),
        on_epoch_end=lambda *_: marks.append(time.perf_counter()),
    )
    model.fit(data, verbose=0, callbacks=[timer])
    return (marks[1] - marks[0]) / (int(model.optimizer.iterations.numpy()) - 3)
