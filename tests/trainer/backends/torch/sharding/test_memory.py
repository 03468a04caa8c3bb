"""A rank's memory under `fully_shard`."""

import json

import pytest

from benchmarks.sharding import CELL

pytestmark = [pytest.mark.torch, pytest.mark.wide, pytest.mark.usefixtures("every_epoch")]


def test_a_rank_needs_about_its_share_to_train_and_no_more_to_save(cells):
    cells.update(layers=24, width=1024, is_sharded=True)
    run, weights = cells.remote(CELL), 4 * 24 * 1024**2
    for rank in (0, 1):
        peaks = json.loads(run.logs(rank).splitlines()[-1])
        # With gradients and AdamW's state, the whole model takes four times its weights.
        assert peaks["training"] < 3.5 * weights
        assert peaks["saving"] < peaks["training"] + weights / 4
