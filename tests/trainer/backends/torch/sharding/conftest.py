import pytest

from tests.trainer.backends.torch.sharding.cells import SETUP


@pytest.fixture
def cells(cells, armed):
    cells["armed"] = str(armed)
    cells.local(SETUP)
    return cells
