"""A program's small sums travel as one array."""

import re

import numpy as np
import pytest

pytestmark = pytest.mark.backends("jax")

SUMS = """
table = np.random.default_rng(1).normal(size=(6, 20_000)).astype("float32")

def sums(total, rows):
    def again(total, _):
        hidden = jnp.tanh(rows @ total + 1)
        return (rows.T @ hidden + hidden.sum(0)) / 70, (hidden**2).sum()
    total, each = jax.lax.scan(again, total, length=3)
    large = jnp.tanh(rows @ table).T @ rows
    return total, each, large, rows.T @ rows[:, :4], rows.sum(), rows.max(0), (rows > 0).sum(0)

start = spread(jnp.zeros((6, 6)))
step = jax.jit(sums, donate_argnums={donated})
text = step.lower(start, spread(x, "all")).compile().as_text()
out = jax.device_get(step(start, spread(x, "all")))
is_donated = start.is_deleted()
"""


def summed(cells, donated):
    """The operands of each sum."""
    cells.local(source := SUMS.format(donated=donated))
    wanted = cells.pop("out")
    cells.remote(source)
    for found, expected in zip(cells["out"], wanted, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    return re.findall(r" all-reduce\((.*?)\)", cells["text"])


def test_the_sums_are_unchanged(cells):
    operands = summed(cells, ())
    assert sum(".fused" in each for each in operands) == 2
    # The large one is not copied.
    assert max(each.count("%") for each in operands) == 2


def test_a_program_that_donates_still_does(cells):
    summed(cells, 0)
    assert cells["is_donated"]
    assert "input_output_alias" in cells["text"]
