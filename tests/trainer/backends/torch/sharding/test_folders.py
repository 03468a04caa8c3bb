"""A cell's own calls of `torch.distributed.checkpoint`."""

import pytest

from nbcluster import RemoteError
from tests.trainer.backends.torch.sharding.cells import assert_close

pytestmark = [pytest.mark.torch, pytest.mark.wide, pytest.mark.timeout(600)]

MAKE = """
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
model = fully_shard(nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 5)))
"""


def assert_holds(model, **source):
    import torch.distributed.checkpoint as dcp

    loaded = {name: weight * 0 for name, weight in model.state_dict().items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(loaded, **source)
    assert_close(loaded, dict(model.state_dict()), 0)


@pytest.mark.parametrize("is_joined", [False, True])
def test_safetensors_come_back_with_every_ranks_shards(cells, is_joined):
    from torch.distributed.checkpoint import HuggingFaceStorageReader

    cells.remote(f"""{MAKE}
dcp.save(model.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(
    "out", save_distributed=True, enable_consolidation={is_joined}
))
copy = {{"0.weight": torch.zeros(7, 4)}}
dcp.load(copy, storage_reader=dcp.HuggingFaceStorageReader("out"))
assert torch.equal(copy["0.weight"], model[0].weight.full_tensor())
""")
    assert_holds(cells["model"], storage_reader=HuggingFaceStorageReader("out"))


def test_ranks_that_write_one_name_are_refused(cells):
    save = "dcp.save(model.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter('out'))"
    with pytest.raises(RemoteError, match="save_distributed=True"):
        cells.remote(MAKE + save)


def test_a_save_in_the_background_overlaps_collectives_and_ends_with_the_cell(cells):
    cells.remote("""
    import threading, torch.distributed.fsdp, torch.distributed.checkpoint as dcp
    def save():
        has_planned, may_write = threading.Event(), threading.Event()
        class Late(dcp.FileSystemWriter):
            def write_data(self, *args):
                has_planned.set()
                if nbcluster.rank():
                    may_write.wait()
                return super().write_data(*args)
        dcp.async_save(model.state_dict(), storage_writer=Late("first"))
        # Rank 0's thread goes on to its next collective, and rank 1's does not.
        has_planned.wait()
        for _ in range(5):
            model(x).sum().backward()
            dist.all_reduce(torch.ones(1))
        may_write.set()
        dcp.async_save(model.state_dict(), checkpoint_id="second")
    model = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 5))
    torch.distributed.fsdp.fully_shard(model)
    save()
    """)
    for folder in ("first", "second"):
        assert_holds(cells["model"], checkpoint_id=folder)
