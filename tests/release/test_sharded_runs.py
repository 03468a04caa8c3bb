"""A stored run whose checkpoint has shards."""

import shutil

import msgspec
import numpy as np
import pytest

import nbcluster
from nbcluster.protocol.checkpoint import Checkpoint
from nbcluster.protocol.message import decode
from tests.client.stored.cells import finish
from tests.release import SHARDED
from tests.release.stored_cell import SHARDED_CELL

pytestmark = [pytest.mark.torch, pytest.mark.wide, pytest.mark.timeout(600)]

GRADIENT = np.outer(range(3), range(4))


def formats_in(logdir):
    (file,) = logdir.glob("nbcluster-*/run.json")
    entries = msgspec.json.decode(file.read_bytes())["checkpoints"]
    indexes = (file.parent / "blobs" / entry["index"]["digest"] for entry in entries)
    return {decode(index.read_bytes(), Checkpoint).format for index in indexes}


def test_format_3_opens_whole_and_is_resumed(cells, folder):
    assert formats_in(SHARDED) == {3}
    assert nbcluster.load(SHARDED).checkpoint().weight.tolist() == (-GRADIENT).tolist()
    copy = shutil.copytree(SHARDED, folder / "copy")
    finish(cells, SHARDED_CELL.format(2).replace("zeros_", "ones_"), resume=copy)
    # The second step has half of the first one's momentum.
    assert cells["model"].weight.tolist() == (-2.5 * GRADIENT).tolist()


def test_a_checkpoint_with_no_shards_still_has_format_2(cells):
    run = finish(cells, SHARDED_CELL.format(1).replace("fully_shard(", "("), name="whole")
    assert formats_in(run.logdir) == {2}
