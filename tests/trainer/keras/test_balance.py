"""`--balance`, and the outer optimizer of `--sync-every`."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbcluster
from nbcluster.client.options import RunOptions
from nbcluster.trainer.keras.balance import bounds, rebalanced
from tests.support import in_ci
from tests.support.parity import assert_close, assert_parity, on_cluster, on_one_process


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.floats(1e-3, 1), min_size=1, max_size=9), st.integers(0, 300))
def test_every_row_is_one_replicas_and_none_goes_without(weights, spare):
    fractions, total = np.array(weights) / sum(weights), len(weights) + spare
    ends = bounds(fractions, total)
    assert (ends[0], ends[-1]) == (0, total)
    assert np.diff(ends).min() >= 1
    assert np.abs(np.diff(ends) - 1 - fractions * spare).max() <= 1 + 1e-9


def test_shares_settle_where_the_ranks_take_equally_long():
    def seconds(fractions):
        return np.array([1, 3, 1]) * (0.05 + fractions)

    fractions = np.full(3, 1 / 3)
    for _ in range(5):
        fractions = rebalanced(fractions, fractions / seconds(fractions))
    assert seconds(fractions).max() < 1.05 * seconds(fractions).min()
    assert rebalanced(fractions, fractions / seconds(fractions) * [1, 1.02, 1]) is fractions


SLOW_RANK = """
import time, nbcluster

def work(rows):
    print(f"rows {len(rows)}\\n", end="")
    time.sleep(0.01 * len(rows) * (nbcluster.rank() == 1))
    return np.float32(0)

class Slow(layers.Layer):
    def call(self, inputs):
        return inputs + tf.reshape(tf.numpy_function(work, [inputs], tf.float32), [])

model = keras.Sequential([keras.Input((6,)), Slow(), network()])
model.compile(keras.optimizers.SGD(0.3, global_clipnorm=0.5), SPARSE, metrics=["accuracy"])
out = fit(model, x[:100], y[:100], epochs=4, batch_size=30, sample_weight=np.abs(x[:100, 0]))
"""


@pytest.mark.parity
@pytest.mark.parametrize("devices", in_ci([1, 2], 1))
def test_a_slow_rank_gets_fewer_rows_and_the_weights_stay_the_same(cells, devices):
    run = assert_parity(cells, SLOW_RANK, balance=True, devices=devices)
    fast, slow = ([*map(int, re.findall(r"rows (\d+)", run.logs(rank)))] for rank in (0, 1))
    assert sum(slow[-4 * devices :]) < 40
    assert sum(fast[-4 * devices :]) + sum(slow[-4 * devices :]) == 100


@pytest.mark.parity
def test_the_outer_optimizer_is_nesterovs_on_the_mean_change(cells):
    """Each epoch ends just after the weights were joined."""
    body = "out = fit(classifier(), x[:80], y[:80])['weights']"
    by_hand = """
        models = [classifier(), classifier()]
        weights, outer = models[0].get_weights(), keras.optimizers.SGD(0.7, 0.9, nesterov=True)
        joined = [keras.Variable(each) for each in weights]
        for number, steps in enumerate([[0, 1], [2, 3]] * 2):
            for rank, model in enumerate(models):
                model.set_weights(weights)
                for rows in (slice(20 * s + 10 * rank, 20 * s + 10 * rank + 10) for s in steps):
                    model.train_on_batch(x[rows], y[rows])
            means = [(a + b) / 2 for a, b in zip(*(model.get_weights() for model in models))]
            if number:
                outer.apply([tf.constant(old - new) for old, new in zip(weights, means)], joined)
            else:
                [variable.assign(mean) for variable, mean in zip(joined, means)]
            weights = [variable.numpy() for variable in joined]
        out = weights
    """
    found = on_cluster(cells, body, sync_every=2, outer_optimizer=True).result()["out"]
    assert_close(found, on_one_process(by_hand))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"outer_optimizer": True}, "Add --sync-every"),
        ({"outer_optimizer": "0.7", "sync_every": 8}, "a rate above 0 and a momentum below 1"),
        ({"outer_optimizer": (1, 1), "sync_every": 8}, "a rate above 0 and a momentum below 1"),
        ({"balance": True, "sync_every": 8}, "cannot go with --sync-every"),
    ],
)
def test_flags_that_make_no_sense(flags, message):
    with pytest.raises(nbcluster.ClusterError, match=message):
        RunOptions.from_flags(flags)
