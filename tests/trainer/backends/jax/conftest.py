import pytest

from tests.trainer.backends.jax.cells import SETUP


@pytest.fixture
def armed(tmp_path):
    """While this file exists, the rank that it names dies at `die_if_armed`."""
    return tmp_path / "armed"


@pytest.fixture
def cells(cells, armed):
    """A notebook that has imported JAX."""
    cells["armed"] = str(armed)
    cells.local(SETUP)
    return cells
