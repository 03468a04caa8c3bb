"""Gradients that travel while the backward pass goes on."""

import numpy as np
import pytest

from nbcluster.trainer.keras.overlap import early_groups
from tests.support.parity import assert_close, on_cluster, on_one_process

BODY = """
    wide = [layers.Dense(96, "tanh") for _ in range(4)]
    model = keras.Sequential([keras.Input((6,)), *wide, layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.1, global_clipnorm=0.5), SPARSE)
    out = fit(model, x[:100], y[:100], epochs=1)
"""
# The workers are on one machine, where nothing would overlap.
COUNTED = """
    gang = tf.distribute.get_strategy().extended.context.gang
    usual, gang.overlaps, before = gang.overlaps, {overlaps}, gang.tally()
    try:
        exec({body!r}, own := dict(locals()))
    finally:
        gang.overlaps = usual
    out = own["out"], gang.tally() - before
"""


def test_the_last_variables_go_first_and_the_first_at_the_end():
    assert early_groups([9000, 10, 9000, 10, 100, 9000, 10], 2) == [None, None, 1, 1, 1, 0, 0]
    assert early_groups([100, 100, 100], 2) == early_groups([9000] * 3, 64) == [None] * 3
    assert len(set(early_groups([9000] * 500, 2))) <= 13


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.wide)])
def test_overlapping_changes_no_weight(cells, devices):
    body = "\n".join(line.strip() for line in BODY.splitlines())
    (early, more), (late, fewer) = (
        on_cluster(cells, COUNTED.format(overlaps=o, body=body), devices).result()["out"]
        for o in (True, False)
    )
    # Three groups in each of five steps. A checkpoint may add a few.
    assert more - fewer >= 3 * 5 - 4
    assert_close(early, on_one_process(BODY))
    if devices == 1:
        assert all(map(np.array_equal, early["weights"], late["weights"]))
