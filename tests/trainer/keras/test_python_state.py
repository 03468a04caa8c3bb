"""Telling from Python code whether its results depend on its earlier calls."""

import functools
import random
from random import gauss

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.utils import shuffle

from nbcluster.trainer.keras.python_state import fingerprint, kept_by

RNG, QUEUE, NUMBERS, TABLE = np.random.default_rng(0), [1] * 9, iter(range(99)), np.arange(9)
FRAME = pd.DataFrame({"a": range(3)})


class Data:
    def __init__(self):
        self.rng, self.count, self.order = np.random.default_rng(0), 0, np.arange(9)

    def plain(self, index):
        batch = []
        batch.append(self.order[index] + FRAME.iloc[index]["a"])
        return np.asarray(Image.new("L", (2, 2))) + batch

    def rarely(self, index):
        return self.noise() if index == 7 else 0

    def noise(self):
        return self.rng.normal()

    def counts(self, index):
        self.count += 1

    def records(self, index):
        self.order[index] = 0

    def scales_a_view(self, index):
        rows = self.order[index : index + 2]
        rows *= 2

    def fills_its_own(self, index):
        batch = np.zeros(2)
        for row in range(2):
            batch[row] = self.order[index + row]
        batch /= 255
        return batch


class Derived(Data):
    def rarely(self, index):
        return super().rarely(index)


def counter():
    count = 0

    def call(index):
        nonlocal count
        count += 1

    return call


def imports(index):
    import random as chance

    return chance.random()


@pytest.mark.parametrize(
    "function",
    [
        lambda index: np.random.rand(),
        lambda index: [random.random() for _ in range(2)],
        lambda index: gauss(0, 1),
        lambda index: RNG.normal(),
        lambda index, rng=RNG: rng.normal(),
        lambda index: QUEUE.pop(),
        lambda index: next(NUMBERS),
        functools.partial(lambda rng, index: rng.normal(), RNG),
        Data().rarely,
        Data().counts,
        Data().records,
        Data().scales_a_view,
        lambda index: shuffle(TABLE),
        Derived().rarely,
        counter(),
        imports,
    ],
)
def test_a_state_is_found_in_the_code(function):
    assert kept_by(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda index: TABLE[index] * 2,
        lambda index: np.random.default_rng((3, index)).random(),
        lambda index: random.Random(index).random(),
        Data().plain,
        Data().fills_its_own,
    ],
)
def test_code_without_one_passes_both_checks(function):
    assert kept_by(function) is None
    before = fingerprint([function])
    function(1)
    assert fingerprint([function]) == before


def test_a_call_shows_what_a_library_draws():
    def sample(index):
        return FRAME.sample(1)

    before = fingerprint([sample])
    sample(0)
    assert fingerprint([sample]) != before
