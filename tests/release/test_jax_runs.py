"""A stored run whose checkpoint has pieces of JAX's arrays."""

import shutil

import numpy as np
import pytest

import nbcluster
from tests.client.stored.cells import finish
from tests.release import JAX_SHARDED
from tests.release.stored_cell import JAX_CELL
from tests.release.test_sharded_runs import formats_in

pytestmark = pytest.mark.backends("jax")

FIRST = np.arange(12.0).reshape(4, 3)


def test_format_3_opens_whole_and_is_resumed(cells, folder):
    import jax

    assert formats_in(JAX_SHARDED) == {3}
    weights, key = nbcluster.load(JAX_SHARDED).checkpoint()
    assert weights.tolist() == (2 * FIRST).tolist()
    copy = shutil.copytree(JAX_SHARDED, folder / "copy")
    finish(cells, JAX_CELL.format(2).replace("arange(12.0)", "zeros(12)"), resume=copy)
    assert cells["weights"].tolist() == (4 * FIRST).tolist()
    assert cells["key"] == jax.random.fold_in(key, 1)
