"""Who waits for the end of an input's iterator."""

import threading
import weakref
from itertools import islice

import pytest

from tests.support import wait_until


@pytest.mark.parametrize(
    ("kind", "taken", "waits"),
    [
        ("plain", 4, False),
        ("plain", 3, True),
        ("memory", 4, False),
        ("file", 4, True),
        ("unknown length", 5, False),
        ("length known to Keras", 4, False),
    ],
)
def test_training_waits_only_for_an_iterator_that_may_still_act(kind, taken, waits, tmp_path):
    import tensorflow as tf

    from nbcluster.trainer.tf_io.iterators import elements

    rows, ended_by = tf.data.Dataset.range(4), []
    dataset = {
        "plain": rows,
        "memory": rows.cache(),
        "file": rows.cache(str(tmp_path / "cache")),
        "unknown length": rows.filter(lambda _: True),
        "length known to Keras": rows.filter(lambda _: True),
    }[kind]

    class Watched:
        cardinality = dataset.cardinality

        def __iter__(self):
            weakref.finalize(
                iterator := iter(dataset), lambda: ended_by.append(threading.get_ident())
            )
            return iterator

    length = 4 if kind == "length known to Keras" else None
    assert list(islice(elements(Watched(), dataset, length), taken)) == [0, 1, 2, 3][:taken]
    wait_until(lambda: ended_by)
    assert (ended_by == [threading.get_ident()]) == waits
