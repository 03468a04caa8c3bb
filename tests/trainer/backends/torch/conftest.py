import pytest

IMPORTS = """
import os, nbcluster, numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
"""


@pytest.fixture
def armed(tmp_path):
    """While this file exists, a rank dies at `die_if_armed`."""
    return tmp_path / "armed"


@pytest.fixture
def cells(cells):
    """A notebook that has imported PyTorch."""
    cells.local(IMPORTS)
    return cells
