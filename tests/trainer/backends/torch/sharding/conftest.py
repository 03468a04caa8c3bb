import pytest

from tests.trainer.backends.torch.sharding.cells import SETUP


@pytest.fixture
def armed(tmp_path):
    """While this file exists, the last rank dies at `die_if_armed`."""
    return tmp_path / "armed"


@pytest.fixture
def cells(cells, armed):
    cells["armed"] = str(armed)
    cells.local(SETUP)
    return cells
