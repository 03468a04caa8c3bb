"""A term of the loss that does not split, and whose coefficient begins at zero."""

import pytest

from tests.support import BACKEND
from tests.support.parity import assert_parity

pytestmark = pytest.mark.backends("tensorflow", "torch")

WARM_UP = """
warm_up = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: {change})
model.compile(keras.optimizers.SGD(0.05), loss)
out = fit(model, x[:100], target[:100], epochs=3, callbacks=[warm_up])
"""
IN_A_LOSS = """
beta, model = keras.Variable({start}, trainable=False), network(2, None)
def loss(wanted, found):
    return ops.mean((wanted - found) ** 2) + beta * (ops.std(found) - 1) ** 2
"""
IN_A_STEP = """
class Annealed(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.mean((y - y_pred) ** 2, axis=self.axis) + self.beta * {term}(y_pred**2)
model, loss = Annealed([keras.Input((6,)), layers.Dense(2)]), None
model.axis, model.beta = None, {start}
"""
VARIABLE = "keras.Variable(0.0, trainable=False)"
wide = pytest.mark.wide


@pytest.mark.parametrize("start", [0.0, pytest.param(0.01, marks=wide)])
def test_a_loss_is_given_the_whole_batch(cells, start):
    body = IN_A_LOSS.format(start=start) + WARM_UP.format(change="beta.assign(epoch / 2)")
    assert_parity(cells, body)


@pytest.mark.parametrize("start", [VARIABLE, *(["0", "0.0"] if BACKEND == "torch" else [])])
def test_a_step_is_computed_whole(cells, start):
    change = (
        "model.beta.assign(epoch / 9)" if start == VARIABLE else "setattr(model, 'beta', epoch / 9)"
    )
    body = IN_A_STEP.format(term="ops.sum", start=start) + WARM_UP.format(change=change)
    assert_parity(cells, body, notice="once `beta` is raised")


@wide
def test_a_term_that_splits_stays_split_and_its_coefficient_unchanged(cells):
    body = IN_A_STEP.format(term="ops.mean", start=VARIABLE) + WARM_UP.format(change="None")
    assert_parity(cells, body)
